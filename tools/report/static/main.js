// Decompresses the results, and renders the state that the URL fragment holds.

async function loadData() {
  const compressed = new Blob([decodeBase64(findElement("#data").textContent)]).stream();
  const data = await new Response(compressed.pipeThrough(new DecompressionStream("gzip"))).json();
  data.resultsById = Map.groupBy(data.results, (result) => result.id);
  data.backendsByName = new Map(data.backends.map((backend) => [backend.name, backend]));
  return data;
}

const data = await loadData();
let renderedViewKey;

function renderPage() {
  const state = readUrlState();
  const tabs = [...document.querySelectorAll("nav a")];
  const view = tabs.some((tab) => tab.dataset.view === state.view) ? state.view : "matrix";
  // Opening a case does not change this key, so the view behind it keeps its expanded rows and its focus.
  const viewKey = JSON.stringify([view, state.weights, state.at, ...FILTER_NAMES.map((name) => state[name])]);
  if (viewKey !== renderedViewKey) {
    renderedViewKey = viewKey;
    for (const tab of tabs) {
      findElement(`#${tab.dataset.view}`).hidden = tab.dataset.view !== view;
      tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
    }
    if (view === "matrix") showMatrix(data, state);
    if (view === "stages") showStages(data, state);
  }
  showCase(data, state);
}

// A link to a case keeps the current filters. Any other link outside the views scrolls to them.
function handleLinkClick(event) {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (link.hash.startsWith("#case=")) {
    event.preventDefault();
    location.hash = buildStateUrl(parseFragment(link.hash));
  } else if (!link.closest("nav, #matrix")) {
    findElement("nav").scrollIntoView();
  }
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

const filterForm = findElement("#filters");
const caseDialog = findElement("#case");
addEventListener("hashchange", renderPage);
filterForm.addEventListener("submit", (event) => event.preventDefault());
filterForm.addEventListener("input", ({ target }) => {
  history.replaceState(null, "", buildStateUrl({ [target.name]: target.value }));
  renderPage();
});
caseDialog.addEventListener("click", ({ target }) => {
  if (target === caseDialog) caseDialog.close(); // a click on the backdrop
});
caseDialog.addEventListener("close", () => {
  if (readUrlState().case && !caseDialog.open) location.hash = buildStateUrl({ case: "", on: "" });
});
document.addEventListener("click", handleLinkClick);
findElement("#theme").addEventListener("click", toggleTheme);
renderPage();
if (location.hash) findElement("nav").scrollIntoView();
document.body.dataset.ready = "";
