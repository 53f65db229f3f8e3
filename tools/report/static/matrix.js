// Filters the pre-rendered matrix, and expands a row into its cases.

const FILTER_NAMES = ["verdict", "backend", "model", "stage", "q"];
const MAX_AUTO_EXPAND_CASE_COUNT = 60; // if a filter matches at most this many cases, all rows expand
const CASE_PAGE_SIZE = 200;

function getSearchText(result) {
  result.searchText ??= [result.id, result.backend, result.op, result.blamed_op, result.verdict, result.message, result.diagnosis]
    .join(" ").toLowerCase();
  return result.searchText;
}

function createFilterPredicate(state) {
  const searchTerms = (state.q ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  return (result) =>
    (!state.verdict || state.verdict === result.verdict || state.verdict === `any-${result.category}`)
    && ["backend", "model", "stage"].every((field) => !state[field] || state[field] === result[field])
    && searchTerms.every((term) => getSearchText(result).includes(term));
}

function createCaseRow(data, caseId) {
  const results = data.resultsById.get(caseId);
  const cells = data.backends.map(({ name }) => {
    const result = results.find(({ backend }) => backend === name);
    return result ? createHtml("td", {}, createVerdictLink(data, result, formatDuration(result.time_ms))) : createEmptyCell();
  });
  const wrappableId = formatShortId(results[0]).split(/(?<=[./])/).map((part) => [part, createHtml("wbr")]);
  return createHtml("tr", { class: "case-row" }, createHtml("th", { scope: "row" }, wrappableId), cells);
}

function appendCaseRows(data, tableBody, caseIds) {
  tableBody.append(...caseIds.slice(0, CASE_PAGE_SIZE).map((caseId) => createCaseRow(data, caseId)));
  const remainingIds = caseIds.slice(CASE_PAGE_SIZE);
  if (!remainingIds.length) return;
  const showNextPage = () => {
    buttonRow.remove();
    appendCaseRows(data, tableBody, remainingIds);
  };
  const button = createHtml("button", { click: showNextPage }, `Show more (${formatNumber(remainingIds.length)} left)`);
  const buttonRow = createHtml("tr", { class: "case-row" }, createHtml("th", {}, button));
  tableBody.append(buttonRow);
}

function setRowExpanded(data, tableBody, results, isExpanded) {
  tableBody.querySelector("button").setAttribute("aria-expanded", isExpanded);
  tableBody.querySelectorAll(".case-row").forEach((row) => row.remove());
  if (isExpanded) appendCaseRows(data, tableBody, listUnique(results.map((result) => result.id)));
}

function showMatrix(data, state) {
  for (const name of FILTER_NAMES) {
    const field = findElement("#filters").elements[name];
    if (field.value !== (state[name] ?? "")) field.value = state[name] ?? "";
  }
  const isFiltered = FILTER_NAMES.some((name) => state[name]);
  const matches = data.results.filter(createFilterPredicate(state));
  const shouldExpand = isFiltered && listUnique(matches.map((result) => result.id)).length <= MAX_AUTO_EXPAND_CASE_COUNT;
  const matchesByRow = Map.groupBy(matches, (result) => result.rowIndex);
  [...findElement("#matrix table").tBodies].forEach((tableBody, rowIndex) => {
    const results = matchesByRow.get(rowIndex) ?? [];
    const backendNames = new Set(results.map((result) => result.backend));
    tableBody.hidden = !results.length;
    tableBody.rows[0].querySelectorAll("td").forEach((cell, columnIndex) =>
      cell.classList.toggle("unmatched", isFiltered && !backendNames.has(data.backends[columnIndex].name)));
    setRowExpanded(data, tableBody, results, shouldExpand && !tableBody.hidden);
    const button = tableBody.querySelector("button");
    button.onclick = () => setRowExpanded(data, tableBody, results, button.getAttribute("aria-expanded") === "false");
  });
  findElement("#matches").textContent = isFiltered
    ? `${formatNumber(matches.length)} of ${formatNumber(data.results.length)} results match.`
    : "Failures first. A cell gives its worst verdict, and how many of its cases have it.";
  findElement("#clear").hidden = !isFiltered;
}
