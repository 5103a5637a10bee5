// Writes figures, names and JSON for people.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const figure = (value) => (Number.isFinite(value) ? COMPACT.format(value) : "–");
export const milliseconds = (ms) => (ms < 999.5 ? `${figure(ms)} ms` : `${figure(ms / 1000)} s`);
export const words = (name) => name.replaceAll("_", " ");
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`);

export function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= 2 * each) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

/** Lays JSON out without parsing it, which would refuse NaN and round 64-bit integers. */
export function layOut(text) {
  const open = [];
  const newline = () => "\n" + "  ".repeat(open.filter((bracket) => bracket === "{").length);
  return text.replace(/"(?:[^"\\]|\\.)*"|{}|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") open.push(token);
    if (token === "}" || token === "]") open.pop();
    if (token === "{" || (token === "," && open.at(-1) === "{")) return token + newline();
    if (token === "}") return newline() + token;
    return token === "," || token === ":" ? `${token} ` : token.trim();
  });
}
