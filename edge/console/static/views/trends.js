import { appState, buildQuery, fetchJson, getSheetHash, navigate, renderJobSelect } from "../api.js";
import { renderDefectMap, renderLineChart, renderRollMap } from "../charts.js";
import { formatPlural, h, renderCard, renderField, renderPlaceholder, renderSelect, renderTag } from "../dom.js";

// [measure, chart title, minimum range of the y axis]
const DRIFT_CHARTS = [
  ["colour_delta_e", "Colour, ΔE off", [0, 8]],
  ["offset_mm", "Placement, mm off", [0, 2]],
  ["ink_percent", "Ink in type, %", [80, 120]],
  ["scale_percent", "Scale, %", [99, 101]],
  ["bar_growth_percent", "Bar growth, % of a module", [-25, 25]],
  ["barcode_grade", "Lowest barcode grade, indicative", [0, 4]],
];
const CAUSE_LABELS = { nozzle: "Nozzle", roller: "Roller", cylinder: "Same place", lane: "Same lane" };
const ALL_LANES = "all";

function renderFilters(jobs, { job, lane, serial }, lanes, isRoll) {
  const applyFilters = (event) => {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.currentTarget));
    navigate(`#trends?${new URLSearchParams(event.target.name === "job" ? { job: values.job } : values)}`);
  };
  const scopes = [
    ["", isRoll ? "The roll" : "The page"],
    [ALL_LANES, "All items"],
    ...lanes.map((number) => [number, `Lane ${number}`]),
  ];
  return h(
    "form.row.map-filters",
    { onchange: applyFilters, onsubmit: applyFilters },
    renderJobSelect(jobs, job, "All jobs"),
    lanes.length > 0 && [
      renderField("Map of", renderSelect("lane", scopes, lane)),
      lane && renderField("Serial", h("input", { name: "serial", value: serial })),
    ],
  );
}

function renderRoll(roll) {
  const renderExportLink = (label, end) =>
    h("a.button.small", { href: `api/jobs/${roll.job}/roll.csv?counted_from=${end}`, download: "" }, label);
  const faults = roll.items?.length
    ? formatPlural(roll.items.length, "rejected item")
    : formatPlural(roll.defects.length, "defect");
  return [
    h(
      "h2",
      `The roll: ${faults} in ${roll.length_m} m`,
      h("span.keys", h("span.key.bad", "Defect"), h("span.key.diverted", "Diverted for another reason")),
      h(
        ".row",
        "Rewinder list",
        renderExportLink("From the core", "start"),
        renderExportLink("From the outer end", "end"),
      ),
    ),
    renderRollMap(roll),
  ];
}

const renderMap = (title, note, spots, repeats) => [
  h("h2", title, h("span", note)),
  spots.length ? renderDefectMap(spots, repeats) : renderPlaceholder("No defects to show."),
];

function renderRepeats(repeats) {
  const links = repeats.map((defect) =>
    h(
      "a.repeat",
      { href: getSheetHash(defect.last_sheet) },
      renderTag(CAUSE_LABELS[defect.cause], "warn"),
      h("span", defect.text),
      h("span.dim", formatPlural(defect.sheets, "sheet")),
    ),
  );
  return renderCard(
    "Repeats",
    h(".scroll", links.length ? links : h("p.dim", "No defect repeats more often than chance would have it.")),
  );
}

export async function renderTrendsView({ job = appState.live.job?.id ?? "", lane = "", serial = "" }) {
  serial = lane && serial;
  const [jobs, trends, roll, itemMap] = await Promise.all([
    fetchJson("job-names"),
    fetchJson(`trends${buildQuery({ job })}`),
    job ? fetchJson(`jobs/${encodeURIComponent(job)}/roll`) : null,
    job ? fetchJson(`item-defects${buildQuery({ job, serial, lane: lane === ALL_LANES ? null : lane })}`) : null,
  ]);
  const showsItems = lane && itemMap;
  const showsRoll = roll && !showsItems;
  const driftCharts = DRIFT_CHARTS.filter(([measure]) => trends.drift.some((point) => measure in point.measures));
  const renderSelectedMap = () => {
    if (showsItems) return renderMap("Defects on the item, in mm", "", itemMap.spots, []);
    if (showsRoll) return renderRoll(roll);
    const note = trends.rejects > 0 && `last ${formatPlural(trends.rejects, "reject")}`;
    return renderMap("Where defects fall, in mm", note, trends.spots, trends.repeats);
  };
  return h(
    `.layout.${showsRoll ? "web" : ""}`,
    h(
      "section.card.map",
      renderFilters(jobs, { job, lane, serial }, itemMap?.lanes ?? [], !!roll),
      renderSelectedMap(),
    ),
    !showsRoll && renderRepeats(trends.repeats),
    h(
      ".drifts",
      driftCharts.length
        ? driftCharts.map(([measure, title, minRange]) =>
            renderCard(title, renderLineChart(trends.drift, measure, minRange)),
          )
        : renderCard("Drift", renderPlaceholder("No sheet here has had its colour or placement measured.")),
    ),
  );
}
