// Line charts, bars and the error map.

const DASH_PATTERNS = ["", "7 3", "2 3", "9 3 2 3"];
const SERIES_COLOR_COUNT = 6;
const CHART_HEIGHT = 250;
const CHART_MARGINS = { left: 56, right: 18, top: 12, bottom: 26 };
const NON_FINITE_ERROR = 1e30;

const isFiniteError = (errorRatio) => errorRatio != null && errorRatio < NON_FINITE_ERROR;

// Series differ in both colour and dash pattern.
const getSeriesStyle = (index) => ({
  color: `var(--series-${index % SERIES_COLOR_COUNT})`,
  dash: DASH_PATTERNS[index % DASH_PATTERNS.length],
});

// Maps the decades that `values` span onto the pixels from `start` to `end`.
function createLogAxis(values, start, end) {
  const minPower = Math.floor(Math.log10(findMin(values)));
  const maxPower = Math.max(Math.ceil(Math.log10(findMax(values))), minPower + 1);
  const step = Math.ceil((maxPower - minPower) / 7);
  const ticks = [];
  for (let power = minPower; power <= maxPower; power += step) ticks.push(10 ** power);
  const toPixel = (value) => start + ((Math.log10(value) - minPower) / (maxPower - minPower)) * (end - start);
  return { ticks, toPixel };
}

function createLine(series, points) {
  return createSvg("polyline", { class: "trace", points: points.join(" "), "stroke-dasharray": series.dash });
}

function createMarker(series, x, y, title) {
  const attributes = { class: series.isHollow ? "point hollow" : "point", cx: x, cy: y, r: series.isHollow ? 4.5 : 2.5 };
  return createSvg("circle", attributes, title && createSvg("title", {}, title));
}

function createLegend(seriesList) {
  const createSwatch = (series) =>
    createSvg("svg", { width: 28, height: 12, style: `color: ${series.color}`, "aria-hidden": true },
      createLine(series, [[0, 6], [28, 6]]), series.isHollow && createMarker(series, 14, 6));
  return createHtml("div", { class: "legend" }, seriesList.map((series) => createHtml("span", {}, createSwatch(series), series.name)));
}

// Returns the ticks whose labels fit within `width` without overlapping.
function selectVisibleTicks(ticks, toPixelX, width) {
  let nextFreeX = 0;
  return ticks.filter(([value, text]) => {
    const halfWidth = text.length * 3.4;
    const isVisible = toPixelX(value) - halfWidth >= nextFreeX && toPixelX(value) + halfWidth <= width;
    if (isVisible) nextFreeX = toPixelX(value) + halfWidth + 8;
    return isVisible;
  });
}

// Each series has `points` [x, y] with y > 0, and optionally `leadingPoints`, where its line starts unmarked.
// `scaleX` maps an x to 0..1, and `ticks` are [x, text].
function createLineChart({ label, width, seriesList, scaleX, ticks, formatY }) {
  const { left, right, top, bottom } = CHART_MARGINS;
  const visibleSeries = seriesList.filter((series) => series.points.length);
  const yValues = visibleSeries.flatMap((series) => series.points.map(([, y]) => y));
  const { ticks: yTicks, toPixel: toPixelY } = createLogAxis(yValues, CHART_HEIGHT - bottom, top);
  const toPixelX = (value) => left + scaleX(value) * (width - left - right);
  const chart = createSvg("svg", { viewBox: `0 0 ${width} ${CHART_HEIGHT}`, width, role: "img", "aria-label": label },
    yTicks.map((value) => [
      createSvg("line", { class: "grid", x1: left, x2: width - right, y1: toPixelY(value), y2: toPixelY(value) }),
      createSvg("text", { x: left - 6, y: toPixelY(value) + 4, "text-anchor": "end" }, formatY(value)),
    ]),
    selectVisibleTicks(ticks, toPixelX, width).map(([value, text]) => [
      createSvg("line", { class: "grid", x1: toPixelX(value), x2: toPixelX(value), y1: top, y2: CHART_HEIGHT - bottom }),
      createSvg("text", { x: toPixelX(value), y: CHART_HEIGHT - 8, "text-anchor": "middle" }, text),
    ]),
    visibleSeries.map((series) => {
      const linePoints = [...(series.leadingPoints ?? []), ...series.points];
      const markedPoints = series.isLineOnly ? [] : series.points;
      return createSvg("g", { style: `color: ${series.color}`, "data-series": series.name },
        createLine(series, linePoints.map(([x, y]) => [toPixelX(x), toPixelY(y)])),
        markedPoints.map(([x, y]) => createMarker(series, toPixelX(x), toPixelY(y), `${series.name}: ${formatY(y)}`)));
    }));
  return [chart, createLegend(visibleSeries)];
}

function createSweepChart(result, backend, width) {
  const toChartPoints = (points, field) => points.filter((point) => point[field] > 0).map((point) => [point.length, point[field]]);
  const sweepPoints = result.rungs.filter((point) => point.length > 0);
  const measured = toChartPoints(sweepPoints.filter((point) => point.state === "measured"), "time_ms");
  const predicted = toChartPoints(sweepPoints.filter((point) => point.state === "predicted"), "time_ms");
  if (!measured.length && !predicted.length) return null;
  // The watchdog limits one submission, so show that time where the run is split into several.
  const submissions = toChartPoints(sweepPoints.filter((point) => point.submission_ms < point.time_ms / 2), "submission_ms");
  const ceilings = toChartPoints(sweepPoints, "ceiling_ms");
  const lengths = sweepPoints.map((point) => point.length);
  const minLength = findMin(lengths);
  const maxLength = findMax(lengths);
  const watchdogMs = backend.watchdog_s * 1000;
  const watchdog = watchdogMs > 0 ? [[minLength, watchdogMs], [maxLength, watchdogMs]] : [];
  return createLineChart({
    label: "Time against length, on log axes",
    width,
    scaleX: (length) => (maxLength > minLength ? Math.log(length / minLength) / Math.log(maxLength / minLength) : 0.5),
    ticks: lengths.map((length) => [length, formatNumber(length)]),
    formatY: formatDuration,
    seriesList: [
      { name: "measured", color: "var(--accent)", points: measured },
      { name: "longest submission", color: "var(--series-2)", dash: "4 2", points: submissions },
      { name: "predicted, not run", color: "var(--fail)", dash: "2 3", isHollow: true, leadingPoints: measured.slice(-1), points: predicted },
      { name: "ceiling", color: "var(--known)", dash: "7 3", isLineOnly: lengths.length > 1, points: ceilings },
      { name: "watchdog", color: "var(--text)", dash: "9 3 2 3", isLineOnly: true, points: watchdog },
    ],
  });
}

function createLayerErrorSection(results, width) {
  const nodeNames = listUnique(results.flatMap((result) => result.layers.map(([nodeName]) => nodeName)));
  const seriesList = results.map((result, index) => ({
    name: result.backend,
    ...getSeriesStyle(index),
    points: result.layers
      .filter(([, error]) => error > 0)
      .map(([nodeName, error]) => [nodeNames.indexOf(nodeName), Math.min(error, 1e3)]),
  }));
  if (!seriesList.some((series) => series.points.length)) return null;
  const chart = createLineChart({
    label: "Relative error along the stage",
    width,
    seriesList,
    scaleX: (index) => (index + 0.5) / nodeNames.length,
    ticks: nodeNames.map((nodeName, index) => [index, nodeName.split(".").slice(-3).join(".")]),
    formatY: formatNumber,
  });
  const caption = "Relative error against float64, drawn up to 1,000. A node with zero error has no point.";
  return createSection("Error along the layers", caption, chart);
}

const createBar = (fraction, className = "") =>
  createHtml("span", { class: `bar ${className}`, style: `width: ${Math.min(Math.max(fraction, 0), 1) * 100}%` });

// A log scale of error ratios from 1e-4 to 100, which puts the limit at two thirds.
function createGauge(name, errorRatio) {
  const hasValue = isFiniteError(errorRatio);
  const text = hasValue ? `${formatNumber(errorRatio)}× its limit` : "NaN, infinity or a wrong shape";
  return createHtml("div", { class: hasValue && errorRatio <= 1 ? "pass" : "fail" },
    `${name}: `, createHtml("b", {}, text),
    createHtml("div", { class: "gauge" }, createBar(hasValue ? (Math.log10(errorRatio) + 4) / 6 : 1)));
}

function createErrorMap(grid) {
  const rowCount = grid.length;
  const columnCount = findMax(grid.map((row) => row.length));
  const createCell = (errorRatio, x, y) => {
    const isOverLimit = errorRatio == null || errorRatio > 1;
    const opacity = isOverLimit ? Math.min(1, 0.6 + Math.log10(errorRatio ?? NON_FINITE_ERROR) / 5) : 0.06 + errorRatio * 0.2;
    return createSvg("rect", { class: isOverLimit ? "fail" : "skip", x, y, width: 1, height: 1, opacity },
      createSvg("title", {}, isFiniteError(errorRatio) ? `${formatNumber(errorRatio)}× the limit` : "not finite"));
  };
  return createSvg("svg", {
    class: "map", viewBox: `0 0 ${columnCount} ${rowCount}`, preserveAspectRatio: "none", role: "img",
    style: `height: ${Math.min(Math.max(rowCount * 12, 32), 192)}px`, "aria-label": "Error map",
  }, grid.map((row, y) => row.map((errorRatio, x) => createCell(errorRatio, x, y))));
}
