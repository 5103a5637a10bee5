// Turns two readings of the server's running totals into rates, latencies and batch sizes.

export const modelId = (model) => `${model.name}/${model.version}`;

/** What each model did between two readings, by id. A model whose totals have begun anew is left out. */
export function trafficBetween(before, after) {
  const earlier = new Map(before.models.map((model) => [modelId(model), model.totals]));
  const traffic = new Map();
  for (const model of after.models) {
    const [old, now] = [earlier.get(modelId(model)), model.totals];
    if (!old || now.successes < old.successes || now.failures < old.failures) continue;
    traffic.set(modelId(model), {
      successes: now.successes - old.successes,
      failures: now.failures - old.failures,
      runs: now.runs - old.runs,
      rows: now.rows - old.rows,
      latencies: now.latency_counts.map((count, bucket) => count - old.latency_counts[bucket]),
      queued: model.queued_requests,
    });
  }
  return traffic;
}

/** Assumes that the requests of a bucket are spread evenly over it, as Prometheus does. */
function quantileMs(counts, boundsS, share) {
  let rank = share * counts.reduce((sum, count) => sum + count, 0);
  for (const [bucket, count] of counts.entries()) {
    if (count && rank <= count) {
      const low = boundsS[bucket - 1] ?? 0;
      return 1000 * (low + ((boundsS[bucket] ?? low) - low) * (rank / count));
    }
    rank -= count;
  }
  return NaN;
}

/** The figures of several models together. One that has no meaning without traffic is NaN. */
export function summarise(parts, seconds, boundsS) {
  const sum = (read) => parts.reduce((total, part) => total + read(part), 0);
  const latencies = [...boundsS, Infinity].map((_, bucket) => sum((part) => part.latencies[bucket]));
  return {
    answered: sum((part) => part.successes) / seconds,
    failed: sum((part) => part.failures) / seconds,
    p50: quantileMs(latencies, boundsS, 0.5),
    p99: quantileMs(latencies, boundsS, 0.99),
    rows: sum((part) => part.rows) / sum((part) => part.runs),
    queued: sum((part) => part.queued),
  };
}
