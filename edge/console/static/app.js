// Entry point: signs in, polls the line's state, and routes the URL's hash to a view.
import { appState, fetchJson, postJson, renderCredentialFields } from "./api.js";
import { formatLabel, h, renderCard, renderPlaceholder, setChildren } from "./dom.js";
import { showDialog } from "./feedback.js";
import { renderEquipmentView } from "./views/equipment.js";
import { renderJobsView } from "./views/jobs.js";
import { renderLanesView } from "./views/lanes.js";
import { renderLiveView, STATE_NAMES } from "./views/live.js";
import { renderMailpiecesView } from "./views/mailpieces.js";
import { renderReportsView } from "./views/reports.js";
import { renderSensitivityView } from "./views/sensitivity.js";
import { renderSheetView } from "./views/sheet.js";
import { renderSheetsView } from "./views/sheets.js";
import { renderTrendsView } from "./views/trends.js";

const VIEWS = {
  live: renderLiveView,
  sheets: renderSheetsView,
  sheet: renderSheetView,
  trends: renderTrendsView,
  jobs: renderJobsView,
  sensitivity: renderSensitivityView,
  reports: renderReportsView,
  mailpieces: renderMailpiecesView,
  lanes: renderLanesView,
  equipment: renderEquipmentView,
};
// The navigation link of each view that has none of its own.
const PARENT_VIEWS = { sheet: "sheets", mailpieces: "reports", lanes: "reports" };
const POLL_INTERVAL_MS = 500;
const POLL_TIMEOUT_MS = 5000;
const RETRY_INTERVAL_MS = 5000;
const DISCONNECTED_STATE = {
  state: "fault",
  title: "No contact with the appliance",
  advice: "This screen can't tell whether sheets are being inspected. Check the appliance and its network.",
  also: [],
};
const main = document.getElementById("view");
let viewController = new AbortController();

async function showView() {
  viewController.abort();
  viewController = new AbortController();
  const { signal } = viewController;
  const [path, search] = location.hash.slice(1).split("?");
  const name = Object.hasOwn(VIEWS, path) ? path : "live";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${PARENT_VIEWS[name] ?? name}` ? "page" : null;
  }
  main.ariaBusy = "true";
  const params = Object.fromEntries(new URLSearchParams(search));
  const view = await VIEWS[name](params, signal).catch((error) => renderCard(null, renderPlaceholder(error.message)));
  if (signal.aborted) return;
  setChildren(main, view).className = name;
  main.ariaBusy = "false";
}

async function pollLiveState() {
  try {
    appState.live = await fetchJson("live", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  } catch (error) {
    if (error.status === 401) return location.reload();
    appState.live = {
      recent: [],
      rejects: [],
      ...appState.live,
      waiting_ms: {},
      sheets_per_min: null,
      standing: DISCONNECTED_STATE,
    };
  }
  const { state } = appState.live.standing;
  document.body.dataset.state = state;
  document.getElementById("lamp").textContent = STATE_NAMES[state];
  document.title = `${STATE_NAMES[state]} · sheetgate`;
  dispatchEvent(new Event("live"));
  setTimeout(pollLiveState, POLL_INTERVAL_MS);
}

async function signIn() {
  for (;;) {
    try {
      return await fetchJson("session");
    } catch (error) {
      if (error.status === 401) {
        await showDialog(
          "Sign in",
          renderCredentialFields("Your"),
          "Sign in",
          (values) => postJson("session", values),
          { hasBackButton: false },
        );
      } else {
        setChildren(main, renderCard(null, renderPlaceholder(error.message)));
        await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
      }
    }
  }
}

function renderUser({ name, role, signed_in }) {
  const signOut = () => fetchJson("session", { method: "DELETE" }).then(() => location.reload());
  return [
    h("p", { title: name }, h("b", signed_in ? name : "This console"), h("small", formatLabel(role))),
    signed_in && h("button.quiet", { onclick: signOut }, "Sign out"),
  ];
}

appState.session = await signIn();
setChildren(document.getElementById("user"), renderUser(appState.session));
await pollLiveState();
addEventListener("hashchange", showView);
showView();
