// The dialog that shows one case on one backend.

function createAccuracySections({ accuracy, map }) {
  if (!accuracy) return null;
  const shapeText = accuracy.shape?.length ? ` of shape ${accuracy.shape.join(" × ")}` : "";
  const gaugeCaption = `${formatNumber(accuracy.bad ?? 0)} of ${formatNumber(accuracy.checked)} checked elements are over their limit. Log scale.`;
  const mapCaption = `A grid over the output${shapeText}. A solid cell holds an element over its limit; a faint one does not.`;
  return [
    createSection("Error against its bound", gaugeCaption,
      createGauge("Worst element", accuracy.worst),
      createGauge("Root mean square", accuracy.rms),
      createHtml("div", { class: "gauge-scale" }, "limit")),
    map?.length && createSection("Error map", mapCaption, createErrorMap(map)),
  ];
}

function createSweepSection(result, backend, width) {
  if (!result.rungs.length) return null;
  const createStateLabel = (point) =>
    point.ceiling_ms && point.time_ms > point.ceiling_ms ? createHtml("b", {}, "over its ceiling") : point.state.replace("-", " ");
  const rows = result.rungs.map((point) =>
    [formatNumber(point.length), createStateLabel(point), ...[point.time_ms, point.cold_ms, point.ceiling_ms].map(formatDuration)]);
  return createSection(`Length sweep, in ${result.unit || "steps"}`, "",
    createSweepChart(result, backend, width), createTable(["Length", "State", "Time", "Cold", "Ceiling"], rows));
}

function createReplaySection(command) {
  if (!command) return null;
  const commandElement = createHtml("pre", { id: "replay" }, command);
  const copyCommand = async () => {
    getSelection().selectAllChildren(commandElement);
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // the clipboard API is unavailable on plain HTTP
    }
  };
  const button = createHtml("button", { click: copyCommand }, "Copy");
  return createSection("Replay it", "", createHtml("div", { class: "spread" }, commandElement, button));
}

function createDetailList(result, backend) {
  const times = { Time: formatDuration(result.time_ms), Cold: formatDuration(result.cold_ms), Ceiling: formatDuration(result.ceiling_ms) };
  const details = {
    Device: backend.device,
    Node: result.place,
    Shapes: result.shapes,
    Weights: result.weight_type,
    Contract: result.contract,
    ...(result.rungs.length ? {} : times),
    Machine: result.busy ? "busy with other work while this was timed" : "",
    Expectation: result.expectation,
  };
  const entries = Object.entries(details).filter(([, value]) => value);
  return createHtml("dl", {}, entries.map(([label, value]) => [createHtml("dt", {}, label), createHtml("dd", {}, value)]));
}

function formatWorstError({ accuracy }) {
  if (!accuracy) return "";
  return isFiniteError(accuracy.worst) ? formatNumber(accuracy.worst) : "not finite";
}

function createBackendComparisonSection(data, caseResults) {
  if (caseResults.length < 2) return null;
  const rows = caseResults.map((result) =>
    [result.backend, createVerdictLink(data, result), createTimeLabel(data, result), formatWorstError(result), result.contract]);
  return createSection("On every backend", "", createTable(["Backend", "Verdict", "Time", "Error / limit", "Contract"], rows));
}

// `caseResults` are the results of the same case on all backends.
function createCaseContent(data, result, caseResults, width) {
  const backend = data.backendsByName.get(result.backend);
  const explanation = [result.message, result.diagnosis].filter(Boolean).join("\n");
  const omittedText = `Omitted to keep this page small, and kept in ${data.resultsFileName}: ${result.omittedFields.join(", ")}.`;
  const stageQuery = new URLSearchParams({ view: "stages", model: result.model, stage: result.stage, weights: result.weight_type });
  return [
    explanation && createHtml("p", { class: `notice ${result.category}` }, explanation),
    createDetailList(result, backend),
    createReplaySection(result.replay),
    result.output && createSection("Last output", "", createHtml("pre", { id: "output", tabindex: 0 }, result.output)),
    result.verdict === "wrong" && createAccuracySections(result),
    createSweepSection(result, backend, width),
    result.verdict !== "wrong" && createAccuracySections(result),
    result.audio && createAudioSection(data.clips, result.audio, backend.trainedModels.includes(result.model)),
    createLayerErrorSection([result], width),
    result.omittedFields.length && createHtml("p", { class: "muted" }, omittedText),
    createBackendComparisonSection(data, caseResults),
    createHtml("a", { href: `#${stageQuery}` }, `The whole ${result.stage}, across backends`),
  ];
}

function showCase(data, state) {
  const dialog = findElement("#case");
  releaseAudio();
  if (!state.case) {
    dialog.close();
    return;
  }
  const caseResults = data.resultsById.get(state.case) ?? [];
  const result = state.on ? caseResults.find(({ backend }) => backend === state.on) : caseResults[0];
  const title = createHtml("div", {},
    result && createHtml("p", { class: result.category },
      createHtml("span", { class: "badge state" }, formatVerdict(data, result)), " on ", createHtml("b", {}, result.backend)),
    createHtml("h2", { id: "case-title" }, result ? result.description : "This report has no such case"),
    createHtml("code", { class: "muted" }, state.case));
  const closeButton = createHtml("button", { click: () => dialog.close() }, "Close");
  const width = Math.min(innerWidth - 24, 672);
  dialog.replaceChildren(createHtml("div", {},
    createHtml("div", { class: "spread" }, title, closeButton),
    result && createCaseContent(data, result, caseResults, width)));
  if (!dialog.open) dialog.showModal();
  closeButton.focus();
}
