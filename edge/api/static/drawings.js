// Draws what a model has answered: scores, boxes, vectors and sound.

import { html, styled } from "./dom.js";

const MOST_DRAWN_PIXELS = 1600;
const MOST_CELLS = 96;
/** EXIF's entry for an orientation other than upright, in either byte order. */
const TURNED = /\x01\x12\0\x03\0\0\0\x01\0[\x02-\x08]|\x12\x01\x03\0\x01\0\0\0[\x02-\x08]\0/;
const HUES = [217, 24, 150, 330, 270, 48, 188, 0];

const percent = (share) => `${100 * Math.min(1, Math.max(0, share))}%`;

/** A colour for each label, in the order in which they first come. */
function hues(items) {
  const labels = [...new Set(items.map((item) => item.label))];
  return (label) => HUES[labels.indexOf(label) % HUES.length];
}

/** A bar for each `{label, score}`, which may have a `remark`. */
export function bars(items, { coloured = false } = {}) {
  const hueOf = coloured ? hues(items) : () => HUES[0];
  const bar = ({ label, score, remark }) =>
    styled(
      html("li", {}, html("span", {}, label, remark && html("small", {}, remark)), html("b", {}, score.toFixed(3))),
      { "--share": percent(score), "--hue": hueOf(label) },
    );
  return items.length ? html("ol", { class: "bars" }, items.map(bar)) : html("p", { class: "quiet" }, "Nothing was found.");
}

/** The upright photo, or null if the browser cannot read it. A canvas, unlike a URL, can never be opened as a page. */
export async function picture(blob) {
  const bitmap = await createImageBitmap(blob).catch(() => null);
  if (!bitmap) return null;
  const { width, height } = bitmap;
  const scale = Math.min(1, MOST_DRAWN_PIXELS / Math.max(width, height));
  const canvas = html("canvas", { width: Math.ceil(width * scale), height: Math.ceil(height * scale), role: "img", "aria-label": "The image" });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return styled(html("div", { class: "picture", "data-width": width, "data-height": height }, canvas), { "--ratio": width / height });
}

/** Whether it is a WebP file whose EXIF turns it. The server obeys that and Chromium does not, so boxes would miss. */
export async function isTurnedWebp(blob) {
  if ((await blob.slice(8, 12).text()) !== "WEBP") return false;
  return TURNED.test(new TextDecoder("latin1").decode(await blob.arrayBuffer()));
}

/** Puts a detector's boxes on a `picture`, in place of any that it has. The best lies on top. */
export function drawBoxes(frame, found) {
  const [width, height, hueOf] = [frame.dataset.width, frame.dataset.height, hues(found)];
  const outline = ({ label, score, box }) =>
    styled(html("div", { class: "box" }, html("span", {}, `${label} ${score.toFixed(2)}`)), {
      left: percent(box.xmin / width), top: percent(box.ymin / height),
      right: percent(1 - box.xmax / width), bottom: percent(1 - box.ymax / height), "--hue": hueOf(label),
    });
  frame.replaceChildren(frame.firstChild, ...found.map(outline).reverse());
}

/** The first values of a vector, as a strip of colours. */
export function strip(vector) {
  const shown = vector.slice(0, MOST_CELLS);
  const largest = Math.max(...shown.map(Math.abs)) || 1;
  const cell = (value) => styled(html("i"), { "--hue": value < 0 ? HUES[1] : HUES[0], opacity: Math.abs(value) / largest });
  return html("span", { class: "strip", "aria-hidden": "true" }, shown.map(cell));
}
