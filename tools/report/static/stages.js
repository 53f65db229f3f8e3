// The view of one stage across backends: its time, the time of each op, and the error along its layers.

const RECORDED_LENGTH = "as recorded";

function createStageTimeSection(data, results) {
  const timedResults = results.filter((result) => result.time_ms > 0);
  if (!timedResults.length) return null;
  const getWarmMsPerFrame = (result) => result.time_ms / (result.frames || 1);
  const getColdMsPerFrame = (result) => (result.cold_ms ?? 0) / (result.frames || 1);
  const maxMs = findMax([...timedResults.map(getWarmMsPerFrame), ...timedResults.map(getColdMsPerFrame)]);
  const createTimedRow = (result) => [
    result.backend,
    createVerdictLink(data, result),
    result.frames && formatDuration(getWarmMsPerFrame(result)),
    result.true_width && result.audio_ms && formatNumber(result.time_ms / result.audio_ms),
    createTimeLabel(data, result),
    formatDuration(result.cold_ms),
    createHtml("td", { class: "bars" },
      createBar(getWarmMsPerFrame(result) / maxMs), result.cold_ms && createBar(getColdMsPerFrame(result) / maxMs, "cold")),
  ];
  const createUntimedRow = (result) => [result.backend, createVerdictLink(data, result), createHtml("td", { colspan: 5 })];
  timedResults.sort((a, b) => getWarmMsPerFrame(a) - getWarmMsPerFrame(b));
  const untimedResults = results.filter((result) => !timedResults.includes(result));
  const rows = [...timedResults.map(createTimedRow), ...untimedResults.map(createUntimedRow)];
  const caption = timedResults[0].true_width ? "At the model's true width." : "A narrow model: these times do not predict real speed.";
  return createSection("Time", `${caption} The solid bar is a warm run, and the hollow bar the first.`,
    createTable(["Backend", "Verdict", "Per frame", "Real-time factor", "Warm", "Cold", ""], rows));
}

// Selects the replayed ops that make up one recorded run of the stage. An op without weights has only an f32 case.
function selectReplayTimes(replayResults, weightType) {
  const getKeyWithoutType = (result) => `${result.backend} ${result.id.slice(0, result.id.lastIndexOf("/"))}`;
  const findByType = (variants, type) => variants.find((result) => result.weight_type === type);
  const results = [...Map.groupBy(replayResults, getKeyWithoutType).values()]
    .flatMap((variants) => findByType(variants, weightType) ?? findByType(variants, "f32") ?? []);
  const note = results.every((result) => result.true_width) ? "" : "These are the narrow model's ops.";
  return { results, note, getTime: (result) => result.time_ms };
}

// Selects each sweep's time at `length`. A node whose shape stops growing has no later point, so its last one applies.
function selectSweepTimes(results, length) {
  const getTime = (result) => {
    if (!result.rungs.length) return result.time_ms;
    const point = result.rungs.findLast((candidate) => candidate.length <= length);
    return point?.state === "measured" ? point.time_ms : null;
  };
  return { results, getTime, note: "From the length sweeps: a node that has none in this tier is omitted." };
}

function createOpTimeSection(data, { results, note, getTime }) {
  if (!results.length) return null;
  const sumTimes = (subset) => sumValues(subset.map((result) => (getTime(result) || 0) * result.calls));
  const resultsByBackend = Map.groupBy(results, (result) => result.backend);
  const backendNames = data.backends.map(({ name }) => name).filter((name) => resultsByBackend.has(name));
  const createCell = (cellResults) => {
    // A partial sum would understate the time of a backend that could not run some cases.
    const untimedResult = cellResults.find((result) => !getTime(result));
    if (untimedResult) return createVerdictLink(data, untimedResult, "not timed");
    if (!cellResults.length) return createEmptyCell();
    const fraction = sumTimes(cellResults) / sumTimes(resultsByBackend.get(cellResults[0].backend));
    const notes = [`${Math.round(fraction * 100)}%`, formatReferenceRatio(data, cellResults, getTime)];
    return [formatDuration(sumTimes(cellResults)), " ", createNote(notes.filter(Boolean).join(" · ")), createBar(fraction)];
  };
  const rows = [...Map.groupBy(results, (result) => result.op)]
    .sort(([, a], [, b]) => sumTimes(b) - sumTimes(a))
    .map(([op, opResults]) => [op, ...backendNames.map((name) => createCell(opResults.filter((result) => result.backend === name)))]);
  return createSection("Time by op", `Each op's time alone, multiplied by its calls in one run of the stage. ${note}`,
    createHtml("div", { class: "op-times" }, createTable(["Op", ...backendNames], rows)));
}

// Returns [selected value, control] for the URL parameter `name`. An unknown `requestedValue` selects the first.
function createSelector(title, name, values, requestedValue) {
  const selectedValue = values.includes(requestedValue) ? requestedValue : values[0];
  const updateUrl = () => {
    location.hash = buildStateUrl({ [name]: select.value });
  };
  const select = createHtml("select", { name, change: updateUrl },
    values.map((value) => createHtml("option", { value, selected: value === selectedValue ? "" : null }, value)));
  return [selectedValue, values.length > 0 && createHtml("label", {}, title, select)];
}

// Returns [input of createOpTimeSection, length control]. Defaults to the recorded run, else to a length that every sweep reached.
function selectOpTimes(stageResults, weightType, requestedLength) {
  const replayResults = stageResults.filter((result) => result.op && result.kind === "replay");
  const sweepResults = stageResults.filter((result) => result.op && result.kind === "ladder" && result.weight_type === weightType);
  const lengthsBySweep = sweepResults
    .map((result) => listMeasuredPoints(result).map((point) => point.length))
    .filter((lengths) => lengths.length);
  const choices = listUnique(lengthsBySweep.flat()).sort((a, b) => a - b).map(String);
  if (replayResults.length) choices.unshift(RECORDED_LENGTH);
  const defaultLength = replayResults.length ? RECORDED_LENGTH : String(findMin(lengthsBySweep.map(findMax)));
  const [length, control] = createSelector("Ops at length", "at", choices, requestedLength ?? defaultLength);
  const opTimes = length === RECORDED_LENGTH ? selectReplayTimes(replayResults, weightType) : selectSweepTimes(sweepResults, Number(length));
  return [opTimes, control];
}

// Wraps `section`, which may be null. `caseResults`, if given, add their case id to its title.
function createPanel(section, caseResults) {
  if (!section) return null;
  if (caseResults) section.firstChild.append(" ", createHtml("code", { class: "muted" }, formatShortId(caseResults[0])));
  return createHtml("div", { class: "panel" }, section);
}

function showStages(data, state) {
  const view = findElement("#stages");
  const focusedName = view.contains(document.activeElement) ? document.activeElement.name : null;
  const listValues = (results, field) => listUnique(results.map((result) => result[field]));
  const defaultResult = data.results.find((result) => !result.op && result.true_width && result.audio_ms);

  const [model, modelControl] = createSelector("Model", "model", listValues(data.results, "model").sort(), state.model ?? defaultResult?.model);
  const modelResults = data.results.filter((result) => result.model === model);
  const [stage, stageControl] = createSelector("Stage", "stage", listValues(modelResults, "stage").sort(), state.stage ?? defaultResult?.stage);
  const stageResults = modelResults.filter((result) => result.stage === stage);
  const weightTypes = listValues(stageResults, "weight_type").sort((a, b) => (b === "f32") - (a === "f32") || a.localeCompare(b));
  const [weightType, weightControl] = createSelector("Weights", "weights", weightTypes, state.weights);
  const [opTimes, lengthControl] = selectOpTimes(stageResults, weightType, state.at);

  const wholeStageResults = stageResults.filter((result) => !result.op && result.weight_type === weightType);
  const resultsByCase = [...Map.groupBy(wholeStageResults, (result) => result.id).values()]
    .sort(([a], [b]) => b.true_width - a.true_width || a.id.localeCompare(b.id));
  const chartWidth = view.clientWidth - 34;
  const panels = [
    ...resultsByCase.map((results) => createPanel(createStageTimeSection(data, results), results)),
    createPanel(createOpTimeSection(data, opTimes)),
    ...resultsByCase.map((results) =>
      createPanel(createLayerErrorSection(results.filter((result) => result.layers.length), chartWidth), results)),
  ].filter(Boolean);
  view.replaceChildren(createHtml("form", {}, modelControl, stageControl, weightControl, lengthControl), ...panels);
  if (!panels.length) view.append(createHtml("p", { class: "muted" }, "Nothing of this stage was measured."));
  if (focusedName) view.querySelector(`[name=${focusedName}]`)?.focus();
}
