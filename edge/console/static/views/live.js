import { appState, canOperate, postJson } from "../api.js";
import {
  formatCount,
  formatPercent,
  formatPlural,
  formatSize,
  formatTime,
  getFileName,
  h,
  renderCard,
  renderMetric,
  renderPlaceholder,
  renderTag,
  splitDuration,
  svg,
} from "../dom.js";
import { createActionHandler } from "../feedback.js";
import { createUpdater } from "../refresh.js";

export const STATE_NAMES = { inspecting: "Inspecting", idle: "Idle", attention: "Needs attention", fault: "Fault" };
// SVG paths, so that states differ in shape as well as in colour.
const STATE_ICONS = {
  inspecting: "M24 3a21 21 0 1 0 .01 0zM14 25l7 7 13-15",
  idle: "M24 3a21 21 0 1 0 .01 0zM19 16v16M29 16v16",
  attention: "M24 5 3 42h42zM24 19v10M24 35.5v.1",
  fault: "M15 3h18l12 12v18L33 45H15L3 33V15zM17 17l14 14M31 17 17 31",
};
const STRIP_LENGTH = 60;
const MAX_THUMBNAIL_ATTEMPTS = 5;
const THUMBNAIL_BACKOFF_MS = 400;

function renderBanner({ state, title, advice, also }, watchOnly) {
  return [
    svg("svg", { viewBox: "0 0 48 48", "aria-hidden": "true" }, svg("path", { d: STATE_ICONS[state] })),
    h("h1", STATE_NAMES[state]),
    h(
      ".advice",
      h("p.title", title),
      h("p", advice),
      watchOnly && h("p.also", "Watch only: no sheet is diverted."),
      also.length > 0 &&
        h(
          "details",
          h("summary.also", `Also: ${also.map((problem) => problem.title).join(" · ")}`),
          also.map((problem) => h("p.also", problem.advice)),
        ),
    ),
  ];
}

function renderLatchedAlarms(alarms) {
  return Object.entries(alarms).map(([name, text]) =>
    h(
      ".row.latched",
      { role: "alert" },
      h("p", text),
      canOperate() &&
        h(
          "button",
          { onclick: createActionHandler(() => postJson(`alarms/${name}/acknowledge`, { text })) },
          "Acknowledge",
        ),
    ),
  );
}

function renderJobProgress(job, adjusted) {
  if (!job) return renderMetric("Job", "–", null, h("p.note", canOperate() && h("a", { href: "#jobs" }, "Load a job")));
  const ordered = job.copies === "endless" ? null : (job.sheets_per_copy ?? 0) * job.copies;
  const renderSegment = (kind, sheets) => h(`i.${kind}`, { style: { width: `${(100 * sheets) / ordered}%` } });
  return renderMetric(
    `Job ${job.id} · ${getFileName(job.references)}`,
    formatCount(job.delivered),
    ordered ? `of ${formatPlural(ordered, "sheet")}` : "delivered",
    h(
      ".row.note",
      ordered > 0 && h(".track", renderSegment("good", job.delivered), renderSegment("to-reprint", job.to_reprint)),
      job.to_reprint > 0 && h("a", { href: `#reports?job=${job.id}` }, `${formatCount(job.to_reprint)} to reprint`),
      job.to_pull > 0 && h("a", { href: `#mailpieces?job=${job.id}` }, `${formatCount(job.to_pull)} to pull`),
      adjusted && h("a", { href: "#sensitivity" }, renderTag("Sensitivity changed", "warn")),
    ),
  );
}

function renderMetrics({ job, adjusted, yield_percent, sheets_per_min }, minLeftMs, deadlineMs) {
  const renderNote = (text) => h("p.note", text);
  return [
    renderJobProgress(job, adjusted),
    renderMetric(
      "Yield",
      formatPercent(yield_percent),
      yield_percent != null && "%",
      renderNote(job ? `${formatCount(job.rejected)} rejected of ${formatCount(job.sheets)}` : ""),
    ),
    renderMetric(
      "Speed",
      sheets_per_min == null ? "–" : formatCount(Math.round(sheets_per_min)),
      "a minute",
      renderNote(job?.sheets_per_min ? `Up to ${formatCount(Math.round(job.sheets_per_min))}` : ""),
    ),
    renderMetric(
      "Time to spare",
      ...(Number.isFinite(minLeftMs) ? splitDuration(Math.max(0, minLeftMs)) : ["–", null]),
      renderNote(deadlineMs ? `At worst, of ${splitDuration(deadlineMs).join(" ")}` : ""),
    ),
  ];
}

function renderDeadlineStrip(recent, waiting, deadlineMs) {
  const renderBar = (kind, number, leftMs, text) =>
    h(
      `a.${kind}`,
      { href: `#sheet?number=${number}`, tabindex: -1, title: `Sheet ${number}: ${text}` },
      h("i", { style: { height: `${Math.max(6, (100 * leftMs) / deadlineMs)}%` } }),
    );
  const formatTimeLeft = (ms) => (ms > 0 ? `${splitDuration(ms).join(" ")} left` : "no time left");
  const sheets = [
    ...recent
      .toReversed()
      .map((sheet) =>
        renderBar(
          sheet.passed ? "good" : "bad",
          sheet.number,
          sheet.left_ms ?? 0,
          `${sheet.what}, ${formatTimeLeft(sheet.left_ms)}`,
        ),
      ),
    ...Object.entries(waiting).map(([number, ms]) => renderBar("waiting", number, ms, formatTimeLeft(ms))),
  ].slice(-STRIP_LENGTH);
  return [Array.from({ length: STRIP_LENGTH - sheets.length }, () => h("span", h("i"))), sheets];
}

function renderReject(sheet) {
  const image = h("img", { alt: "", hidden: true, onload: () => (image.hidden = false) });
  // The thumbnail is written shortly after the verdict, and may be skipped during a burst of rejects.
  let attemptCount = 0;
  const loadImage = () => (image.src = `api/sheets/${sheet.number}/thumbnail.jpg`);
  image.onerror = () =>
    ++attemptCount < MAX_THUMBNAIL_ATTEMPTS && setTimeout(loadImage, THUMBNAIL_BACKOFF_MS * attemptCount);
  loadImage();
  return h(
    "a.reject",
    { href: `#sheet?number=${sheet.number}` },
    h(".picture", h("span", "No picture"), image),
    h("b", sheet.what),
    h("span", formatSize(sheet.size_mm) || "\u00a0"),
    h(
      "span",
      `${sheet.page ? `Page ${formatCount(sheet.page)}` : `Sheet ${formatCount(sheet.number)}`} · ${formatTime(sheet.time)}`,
    ),
  );
}

export async function renderLiveView(params, signal) {
  const sections = {
    banner: h("section.banner", { role: "status" }),
    alarms: h("section.alarms"),
    figures: h("section.figures"),
    strip: h(".strip"),
    rejects: h(".rejects"),
  };
  const stripTitle = h("span");
  let rejectElements = new Map();
  const updateBanner = createUpdater(sections.banner, renderBanner);
  const updateAlarms = createUpdater(sections.alarms, renderLatchedAlarms);
  const updateMetrics = createUpdater(sections.figures, renderMetrics);
  const updateStrip = createUpdater(sections.strip, renderDeadlineStrip);
  const updateRejects = createUpdater(sections.rejects, (sheets) => {
    rejectElements = new Map(
      sheets.map((sheet) => [sheet.number, rejectElements.get(sheet.number) ?? renderReject(sheet)]),
    );
    return sheets.length ? [...rejectElements.values()] : renderPlaceholder("No sheet has been rejected.");
  });
  const updateView = () => {
    const { standing, watch_only, recent, waiting_ms, deadline_ms, rejects, ...rest } = appState.live;
    updateBanner(standing, watch_only);
    updateAlarms(appState.live.latched_alarms ?? {});
    updateMetrics(rest, Math.min(...recent.map((sheet) => sheet.left_ms ?? Infinity)), deadline_ms);
    updateStrip(recent, waiting_ms, deadline_ms);
    stripTitle.textContent = `Time left before the gate's deadline${recent.length ? `, last ${formatPlural(recent.length, "sheet")}` : ""}`;
    updateRejects(rejects);
  };
  addEventListener("live", updateView, { signal });
  updateView();
  const legend = h(
    "span.keys",
    h("span.key.good", "Passed"),
    h("span.key.bad", "Rejected"),
    h("span.key.waiting", "Being inspected"),
  );
  return [
    sections.banner,
    sections.alarms,
    sections.figures,
    renderCard([stripTitle, legend], sections.strip),
    renderCard(["Latest rejects", h("a", { href: "#sheets?reason=reject" }, "All rejects")], sections.rejects),
  ];
}
