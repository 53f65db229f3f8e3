// Compares one backend's times with a reference backend's. `rungs` is the JSON key of a result's sweep points.

const listMeasuredPoints = (result) => result.rungs.filter((point) => point.state === "measured" && point.time_ms > 0);

// The reference is our own Vulkan runner on the same device. One from another job counts only on a GPU.
function findReferenceBackend(data, backendName) {
  const backend = data.backendsByName.get(backendName);
  const isVulkanRunner = ({ name }) => /^vulkan\b/.test(name);
  if (isVulkanRunner(backend) || !backend.device) return undefined;
  const candidates = data.backends.filter((other) => isVulkanRunner(other) && other.device === backend.device);
  return candidates.find((other) => other.job === backend.job) ?? candidates.find((other) => other.kind === "gpu");
}

// Two length sweeps may stop at different lengths: returns their times at the greatest that both measured.
function getComparableTimes(result, reference) {
  if (!result.rungs.length) return [result.time_ms, reference.time_ms];
  const referenceTimes = new Map(listMeasuredPoints(reference).map((point) => [point.length, point.time_ms]));
  const sharedPoint = listMeasuredPoints(result).findLast((point) => referenceTimes.has(point.length));
  return sharedPoint ? [sharedPoint.time_ms, referenceTimes.get(sharedPoint.length)] : [];
}

// Formats the total time of `results`, all of one backend, as a multiple of its reference backend's,
// over the cases that both timed. `getTime` optionally selects a result's time.
function formatReferenceRatio(data, results, getTime) {
  const referenceBackend = findReferenceBackend(data, results[0].backend);
  let totalMs = 0;
  let referenceTotalMs = 0;
  for (const result of results) {
    const reference = data.resultsById.get(result.id)
      .find((other) => other.backend === referenceBackend?.name && other.verdict !== "wrong");
    if (!reference) continue;
    const [ms, referenceMs] = getTime ? [getTime(result), getTime(reference)] : getComparableTimes(result, reference);
    if (!ms || !referenceMs) continue;
    totalMs += ms * result.calls;
    referenceTotalMs += referenceMs * result.calls;
  }
  return referenceTotalMs ? `${formatNumber(totalMs / referenceTotalMs)}× ${referenceBackend.name}` : "";
}

function createTimeLabel(data, result) {
  const lastPoint = listMeasuredPoints(result).at(-1);
  const notes = [lastPoint && `at ${formatNumber(lastPoint.length)}`, formatReferenceRatio(data, [result])];
  return [formatDuration(result.time_ms), " ", createNote(notes.filter(Boolean).join(" · "))];
}
