// The form that loads a job.
import { appState, buildQuery, navigate, postJson, renderDownloadButton, uploadFile } from "../api.js";
import { h, renderField, renderSelect, setChildren } from "../dom.js";
import { createActionHandler, renderProgress, showToast } from "../feedback.js";
import { getApprovedSheets, MIN_APPROVED_SHEETS, setApprovedSheets } from "./golden.js";

// No file has this name, so it can be an option beside the library's files.
const GOLDEN_SOURCE = "/golden";
const PIECE_SOURCES = [
  ["", "Fixed length, or PDF/VT records"],
  ["manifest", "From a manifest"],
  ["barcode", "From each sheet's barcode"],
];

const isManifest = (name) => /\.(csv|tsv|txt)$/i.test(name);
const toOptions = (names) => names.map((name) => [name, name]);
const renderNumberInput = (name) => h("input", { name, type: "number", min: 1, value: 1, required: true });
const renderCheckbox = (label, name, checked) => h("label.row", h("input", { name, type: "checkbox", checked }), label);

/** Returns `upload(path, file, query)` and `showStage(text)`, which report to `panel`. */
function createProgressReporter(panel) {
  const showStage = (text) => setChildren(panel, renderProgress(text));
  const upload = (path, file, query) => {
    const controller = new AbortController();
    const bar = h(".field");
    setChildren(panel, bar, h("button", { type: "button", onclick: () => controller.abort() }, "Cancel"));
    const onProgress = (fraction) =>
      fraction < 1 ? setChildren(bar, renderProgress("Uploading…", fraction)) : showStage("Checking the pages…");
    return uploadFile(path + buildQuery({ name: file.name, ...query }), file, {
      signal: controller.signal,
      onProgress,
    });
  };
  return { showStage, upload };
}

async function loadJob(form, { showStage, upload }) {
  const { file, name, endless, pieces, manifest_file, ...ticket } = Object.fromEntries(
    [...new FormData(form)].filter(([, value]) => value !== ""),
  );
  if (endless) ticket.copies = "endless";
  if (!name && !file.name) throw new Error("Choose the job's pages first.");
  if (manifest_file) Object.assign(ticket, await upload("jobs/manifest", manifest_file));
  if (!name) return upload("jobs/upload", file, ticket);
  showStage(name === GOLDEN_SOURCE ? "Building the reference…" : "Checking the pages…");
  if (name !== GOLDEN_SOURCE) return postJson("jobs", { name, ...ticket });
  const result = await postJson("jobs/golden", { sheets: getApprovedSheets(), ...ticket });
  setApprovedSheets([]);
  return result;
}

export function renderJobForm({ pages, recipes }, selectsGolden) {
  const approvedSheets = getApprovedSheets();
  const hasGolden = approvedSheets.length >= MIN_APPROVED_SHEETS;
  const sources = [
    ...(hasGolden ? [[GOLDEN_SOURCE, `Approved sheets ${approvedSheets.join(", ")}`]] : []),
    ...toOptions(pages.filter((name) => !isManifest(name))),
  ];
  const manifests = toOptions(pages.filter(isManifest));
  const progressPanel = h(".row", { hidden: true });
  const onsubmit = createActionHandler(async () => {
    progressPanel.hidden = false;
    const request = loadJob(form, createProgressReporter(progressPanel));
    const { id, notices = [] } = await request.finally(() => (progressPanel.hidden = true));
    showToast([`Job ${id} is queued.`, ...notices].join(" "), notices.length > 0);
    if (form.isConnected) navigate();
  });

  // A section whose condition is false is hidden and disabled, so its fields are neither validated nor sent.
  const conditions = new Map();
  const renderSection = (condition, ...children) => {
    const section = h("fieldset", children);
    conditions.set(section, condition);
    return section;
  };
  const updateSections = () => {
    for (const [section, condition] of conditions)
      section.hidden = section.disabled = !condition(Object.fromEntries(new FormData(form)));
  };
  const renderSourceSelect = (label, name, options, selected) =>
    options.length > 0 && renderField(label, renderSelect(name, [["", "Upload a file"], ...options], selected));
  const getGoldenPath = () => {
    const query = new URLSearchParams(approvedSheets.map((number) => ["sheets", number]));
    if (form.elements.recipe?.value) query.set("recipe", form.elements.recipe.value);
    return `golden.png?${query}`;
  };
  const discardApprovals = () => {
    setApprovedSheets([]);
    navigate("#jobs");
  };
  const form = h(
    "form.card",
    { onsubmit, onchange: updateSections },
    h("h2", "Load a job"),
    renderSourceSelect("Pages", "name", sources, selectsGolden && GOLDEN_SOURCE),
    renderSection(
      ({ name }) => !name,
      renderField("A PDF, TIFF or picture", h("input", { name: "file", type: "file" })),
    ),
    renderSection(
      ({ name }) => name === GOLDEN_SOURCE,
      h(
        ".row",
        renderDownloadButton("Save the reference", getGoldenPath, "small"),
        h("button.small", { type: "button", onclick: discardApprovals }, "Discard"),
      ),
    ),
    h(
      ".row.filters",
      renderField("Copies", renderNumberInput("copies")),
      renderCheckbox("Repeat without end", "endless", selectsGolden),
    ),
    renderSection(({ endless }) => !endless, renderField("Mailpieces", renderSelect("pieces", PIECE_SOURCES))),
    renderSection(({ pieces }) => pieces === "", renderField("Sheets a piece", renderNumberInput("sheets_per_piece"))),
    renderSection(
      ({ pieces }) => pieces === "manifest" && manifests.length > 0,
      renderSourceSelect("Manifest", "manifest", manifests),
    ),
    renderSection(
      ({ pieces, manifest }) => pieces === "manifest" && !manifest,
      renderField("A manifest, as CSV", h("input", { name: "manifest_file", type: "file", required: true })),
    ),
    renderSection(
      ({ pieces }) => pieces === "barcode",
      renderField(
        "The barcode's fields",
        h("input", { name: "piece_barcode", required: true, placeholder: "{piece:8}{sheet:2}{sheets:2}" }),
      ),
    ),
    recipes.length > 0 && renderField("Recipe", renderSelect("recipe", [["", "The defaults"], ...toOptions(recipes)])),
    renderSection(
      ({ recipe, name }) => appState.session.sides.length > 1 && !recipe && name !== GOLDEN_SOURCE,
      renderCheckbox("Printed on both sides", "both_sides", true),
    ),
    h("button.primary", "Check and load"),
    progressPanel,
  );
  updateSections();
  return form;
}
