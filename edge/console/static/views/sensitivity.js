import {
  appState,
  canOperate,
  fetchJson,
  getSheetHash,
  navigate,
  postJson,
  reloadOnConflict,
  renderJobSelect,
  runWithApproval,
} from "../api.js";
import { formatCount, formatPlural, h, renderCard, renderPlaceholder, renderTag, setChildren } from "../dom.js";
import { createActionHandler, showToast } from "../feedback.js";
import { createLatestLoader, startPolling } from "../refresh.js";
import { renderMarkTag } from "./sheets.js";
import { renderZoneEditor, subtractZones } from "./zones.js";

const OPEN_STATES = ["queued", "running", "reprinting"];
const MAX_LISTED_CHANGES = 60;
const POLL_INTERVAL_MS = 2000;
const PREVIEW_DEBOUNCE_MS = 120;
// A slider's position is linear in `toPosition(value)`. Moving it to the right passes more sheets.
const SLIDERS = {
  threshold: {
    label: "Threshold",
    range: [0.7, 0.99],
    toPosition: (v) => Math.log(v / (1 - v)),
    toValue: (x) => 1 / (1 + Math.exp(-x)),
    digits: 3,
    unit: "",
  },
  smallest_defect_mm2: {
    label: "Smallest defect",
    range: [0.1, 20],
    toPosition: Math.log,
    toValue: Math.exp,
    digits: 2,
    unit: " mm²",
  },
  least_contrast_delta_e: {
    label: "Least contrast",
    range: [2, 40],
    toPosition: (v) => v,
    toValue: (x) => x,
    digits: 0,
    unit: " ΔE",
  },
};
const DECOR_SLIDERS = { threshold: { ...SLIDERS.threshold, range: [0.3, 0.9] } };

function renderSlider(key, { label, range, toPosition, toValue, digits, unit }, settings, current, onChange) {
  const [value, appliedValue, recipeValue] = [settings, current.in_force, current.recipe].map(
    (values) => values[key] ?? current.models_threshold,
  );
  const min = toPosition(Math.min(range[0], value, appliedValue, recipeValue));
  const max = toPosition(Math.max(range[1], value, appliedValue, recipeValue));
  const formatValue = (number) => number.toFixed(digits) + unit;
  const output = h(".slider-value");
  const showValue = (number) =>
    setChildren(
      output,
      h("b", formatValue(number)),
      number !== appliedValue && h("small.pending", `in force: ${formatValue(appliedValue)}`),
    );
  const oninput = ({ target }) => {
    settings[key] = +toValue(+target.value).toFixed(digits);
    showValue(settings[key]);
    onChange();
  };
  const disabled = !canOperate();
  return h(
    "label.slider",
    h(".row.apart", h("span", label, h("small.dim", ` recipe: ${formatValue(recipeValue)}`)), showValue(value)),
    h("input", { type: "range", name: key, min, max, step: "any", value: toPosition(value), disabled, oninput }),
  );
}

function renderPreview({ sheets, changes, may_reject_more }, isUnedited) {
  if (isUnedited)
    return renderPlaceholder(
      `Move a slider or draw a zone, to see which of the last ${formatPlural(sheets, "sheet")} would change verdict. Nothing changes until you apply it.`,
    );
  const summaries = [
    ["pass", "pass"],
    ["reject", "be rejected"],
  ].flatMap(([verdict, verb]) => {
    const changedCount = changes.filter((change) => change.would_be === verdict).length;
    return changedCount ? [`${formatCount(changedCount)} more would ${verb}`] : [];
  });
  return [
    h(
      "p.summary",
      changes.length
        ? `Against the settings in force, of the last ${formatPlural(sheets, "sheet")}, ${summaries.join(" and ")}.`
        : `None of the last ${formatPlural(sheets, "sheet")} would change its verdict.`,
    ),
    may_reject_more &&
      h("p.dim", "Findings this slight were not recorded, so more sheets may be rejected than are shown."),
    h(
      ".changes.scroll",
      changes.slice(0, MAX_LISTED_CHANGES).map((change) =>
        h(
          "a.change",
          { href: getSheetHash(change.number) },
          h(
            ".picture",
            h("img", {
              src: `api/sheets/${change.number}/thumbnail.jpg`,
              alt: "",
              loading: "lazy",
              onerror: ({ target }) => target.remove(),
            }),
          ),
          h("div", h("b", change.what), h("p.dim", `Sheet ${formatCount(change.number)}`)),
          h(
            ".tags",
            change.would_be === "pass" ? renderTag("Would pass", "good") : renderTag("Would be rejected", "bad"),
            renderMarkTag(change.mark),
          ),
        ),
      ),
    ),
  ];
}

// Unapplied edits. They persist while the operator opens a sheet from the preview.
let draft = null;

const findEdits = (settings, base) =>
  Object.fromEntries(
    Object.entries(settings).filter(([key, value]) => JSON.stringify(value) !== JSON.stringify(base[key])),
  );

/** Returns `inForce` with the draft's edits, so that zones which another user has applied meanwhile are kept. */
function rebaseDraft({ base, settings }, inForce) {
  const edits = findEdits(settings, base);
  if (edits.zones && findEdits(inForce, base).zones) {
    const keptZones = subtractZones(inForce.zones, subtractZones(base.zones, settings.zones));
    edits.zones = [...keptZones, ...subtractZones(settings.zones, [...base.zones, ...keptZones])];
  }
  return { ...inForce, ...edits };
}

export async function renderSensitivityView(params, signal) {
  const jobs = (await fetchJson("job-names")).filter((job) => OPEN_STATES.includes(job.state) && job.pages);
  const job = jobs.find((candidate) => `${candidate.id}` === `${params.job ?? appState.live.job?.id}`) ?? jobs[0];
  if (!job) return renderCard(null, renderPlaceholder("Sensitivity is set for a job, and no job is open."));
  const path = `jobs/${job.id}/sensitivity`;
  const current = await fetchJson(path);
  const { version, in_force, recipe, decor } = current;
  const settings = draft?.jobId === job.id ? rebaseDraft(draft, in_force) : { ...in_force };
  if (!signal.aborted) draft = { jobId: job.id, base: in_force, settings };
  const getEdits = () => findEdits(settings, in_force);
  const isEdited = () => Object.keys(getEdits()).length > 0;
  const replaceSettings = (values) => {
    Object.assign(settings, values);
    navigate();
  };
  const previewPanel = h(".result");
  const applyButton = h("button.primary", "Apply");
  const discardButton = h("button", { onclick: () => replaceSettings(in_force) }, "Discard");
  const statusTag = h("span");
  let timer = null;
  let isApplying = false;

  const refreshPreview = createLatestLoader(
    () => postJson(`${path}/preview`, getEdits()),
    (preview) => {
      setChildren(previewPanel, renderPreview(preview, !isEdited()));
      applyButton.textContent = preview.loosens ? "Apply, with a supervisor" : "Apply";
    },
  );

  function showEditStatus() {
    applyButton.disabled = discardButton.disabled = !isEdited();
    setChildren(statusTag, isEdited() && renderTag("Not applied yet", "warn"));
  }

  function handleChange() {
    showEditStatus();
    clearTimeout(timer);
    timer = setTimeout(() => refreshPreview().catch((error) => showToast(error.message, true)), PREVIEW_DEBOUNCE_MS);
  }

  const sendEdits = (headers) =>
    fetchJson(`${path}?version=${version}`, { method: "PATCH", body: getEdits(), headers }).then(() => {
      draft = null;
      showToast("Applied from the next sheet, until this job ends.");
      navigate();
    }, reloadOnConflict);
  applyButton.onclick = createActionHandler(async () => {
    const warning = `Some defects that are rejected now will be delivered, until job ${job.id} ends. This goes in the audit trail.`;
    isApplying = true;
    try {
      const { loosens } = await refreshPreview();
      await (loosens ? runWithApproval("Loosen the sensitivity?", warning, "Loosen it", sendEdits) : sendEdits());
    } finally {
      isApplying = false;
    }
  });

  async function reloadIfStale() {
    if ((await fetchJson(path)).version === version || isApplying || signal.aborted) return;
    showToast(`Someone else has changed the sensitivity.${isEdited() ? " Your edits are kept on top of it." : ""}`);
    navigate();
  }

  const zones = decor
    ? renderCard("Zones", renderPlaceholder("A decor has no zones."))
    : renderZoneEditor(job, settings, in_force.zones, handleChange);
  showEditStatus();
  if (canOperate()) await refreshPreview();
  else setChildren(previewPanel, renderPlaceholder("These are the settings in force. An operator can change them."));
  startPolling(reloadIfStale, POLL_INTERVAL_MS, signal);
  return [
    zones,
    h(
      "section.card.controls",
      renderJobSelect(jobs, job.id, null, { onchange: ({ target }) => navigate(`#sensitivity?job=${target.value}`) }),
      h("h2", "← Rejects more", h("span", "Passes more →")),
      Object.entries(decor ? DECOR_SLIDERS : SLIDERS).map(([key, scale]) =>
        renderSlider(key, scale, settings, current, handleChange),
      ),
      canOperate() &&
        h(
          ".buttons",
          applyButton,
          h(".row", discardButton, h("button", { onclick: () => replaceSettings(recipe) }, "Back to the recipe")),
        ),
    ),
    renderCard(["What would change", statusTag], previewPanel),
  ];
}
