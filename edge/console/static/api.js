import { formatLabel, getFileName, h, renderField, renderSelect } from "./dom.js";
import { createActionHandler, showDialog, showToast } from "./feedback.js";

/** The current session, and the latest response of `/api/live`. */
export const appState = { session: null, live: null };

export const canOperate = () => appState.session.role !== "viewer";
export const formatReason = (name) => appState.session.reasons[name] ?? formatLabel(name);

const OBJECT_URL_LIFETIME_MS = 60000;
const CONFLICT_STATUS = 409;
const NO_RESPONSE_TEXT = "The appliance is not answering.";

const createResponseError = (status, body) =>
  Object.assign(new Error(body?.detail ?? `The appliance answered ${status}.`), { status });

export function buildQuery(values) {
  const entries = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

export async function sendRequest(path, { body, headers, ...options } = {}) {
  const isJson = body !== undefined;
  const response = await fetch(`api/${path}`, {
    ...options,
    body: JSON.stringify(body),
    headers: { ...(isJson && { "content-type": "application/json" }), ...headers },
  }).catch(() => {
    throw new Error(NO_RESPONSE_TEXT);
  });
  if (response.ok) return response;
  throw createResponseError(response.status, await response.json().catch(() => null));
}

export async function fetchJson(path, options) {
  const response = await sendRequest(path, options);
  return response.status === 204 ? null : response.json();
}

export const postJson = (path, body, headers) => fetchJson(path, { method: "POST", body, headers });

/**
 * Posts `file`, and resolves to the JSON response. `onProgress` receives the fraction sent, which fetch can't report.
 * `signal` aborts only an incomplete upload: after that, the server may already be acting on it.
 */
export function uploadFile(path, file, { headers = {}, signal, onProgress }) {
  return new Promise((resolve, reject) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    let isSent = false;
    request.open("POST", `api/${path}`);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.upload.onprogress = ({ loaded, total }) => {
      isSent = loaded === total;
      onProgress(isSent ? 1 : loaded / total);
    };
    request.onload = () =>
      request.status < 300 ? resolve(request.response) : reject(createResponseError(request.status, request.response));
    request.onerror = () => reject(new Error(NO_RESPONSE_TEXT));
    request.onabort = () => reject(new Error("The upload was cancelled."));
    signal.addEventListener("abort", () => isSent || request.abort());
    onProgress(0);
    request.send(file);
  });
}

/** A rejection handler. If the screen was stale, it shows the reason and the current state; otherwise it rethrows. */
export function reloadOnConflict(error) {
  if (error.status !== CONFLICT_STATUS) throw error;
  showToast(error.message, true);
  navigate();
}

/**
 * Downloads with fetch, so that an error response is displayed instead of being saved as the file.
 * `path` may be a function, which is called on each click.
 */
export function renderDownloadButton(label, path, className = "") {
  const onclick = createActionHandler(async () => {
    const response = await sendRequest(typeof path === "function" ? path() : path);
    const href = URL.createObjectURL(await response.blob());
    h("a", { href, download: /filename="(.*)"/.exec(response.headers.get("content-disposition"))[1] }).click();
    setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
  });
  return h(`button.${className}`, { type: "button", onclick }, label);
}

export const renderCredentialFields = (labelPrefix) => [
  renderField(`${labelPrefix} name`, h("input", { name: "name", required: true, maxlength: 40, autocomplete: "off" })),
  renderField("Password", h("input", { name: "password", type: "password", required: true, autocomplete: "off" })),
];

/** Asks for confirmation, then calls `callback` with the headers that name the approving supervisor, and an AbortSignal. */
export async function runWithApproval(title, text, submitLabel, callback, { abortLabel, footer } = {}) {
  // Fetched again, since an account can be added while the page is open.
  const { role, supervisor_setup } = await fetchJson("session").catch(() => appState.session);
  if (supervisor_setup) {
    const instructions = supervisor_setup.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
    await showDialog("This needs a supervisor", h("p", instructions), "Close", () => {}, { hasBackButton: false });
    return false;
  }
  const body = [h("p", text), role !== "supervisor" && renderCredentialFields("Supervisor's"), footer];
  const submit = ({ name, password }, signal) =>
    callback(name ? { "x-supervisor": `${encodeURIComponent(name)}:${encodeURIComponent(password)}` } : {}, signal);
  return showDialog(title, body, submitLabel, submit, { abortLabel });
}

export function renderJobSelect(jobs, selectedId, anyLabel, attributes) {
  const options = jobs.map((job) => [job.id, `${job.id} · ${getFileName(job.references)}`]);
  if (selectedId && !jobs.some((job) => `${job.id}` === `${selectedId}`)) options.push([selectedId, selectedId]);
  return renderField(
    "Job",
    renderSelect("job", anyLabel ? [["", anyLabel], ...options] : options, selectedId, attributes),
  );
}

/** Returns the hash of a sheet's view, with a link back to the current view. `row` and `lane` select an item. */
export const getSheetHash = (number, { row, lane, from = location.hash.slice(1) } = {}) =>
  `#sheet${buildQuery({ number, row, lane, from })}`;

/** Navigates to `hash`, or renders the current view again if it is unchanged. */
export function navigate(hash = location.hash) {
  if (hash === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = hash;
}
