import { buildQuery, fetchJson, formatReason, getSheetHash, postJson } from "../api.js";
import {
  formatCount,
  formatLabel,
  formatSentence,
  formatTime,
  h,
  renderCard,
  renderPlaceholder,
  renderProperties,
  setChildren,
  splitDuration,
} from "../dom.js";
import { renderToggleGroup } from "../drawing.js";
import { createViewer } from "../viewer.js";
import { renderBarcodes, renderFields, renderFindings, renderGauges } from "./checks.js";
import { renderApprovalPanel } from "./golden.js";
import { renderItemGrid } from "./items.js";
import { renderMarkPanel } from "./marking.js";
import { renderVerdictTag } from "./sheets.js";

const NO_IMAGES_TEXT =
  "No picture of this sheet is kept. Rejects and near misses have pictures until they expire, and other sheets only while they are recent.";
// The images of the side that is not a duplex sheet's `primary_side` have this prefix.
const REVERSE_PREFIX = "reverse-";
const ORIGIN_LABELS = {
  sheets: "Results",
  trends: "Trends",
  sensitivity: "Sensitivity",
  mailpieces: "Mailpieces",
  lanes: "Lanes",
};

/** Returns the record as seen from one side: that side's findings and images, and the sheet's verdict. */
function selectSide(sheet, side) {
  const isReverse = side !== sheet.primary_side;
  const { verdict, reason, detail, page, ...findings } = sheet.sides?.[side] ?? {};
  const pictures = sheet.pictures.filter((name) => name.startsWith(REVERSE_PREFIX) === isReverse);
  return {
    ...sheet,
    ...(isReverse && { near_misses: [], field_results: [], page_px: null }),
    ...findings,
    items: side === "back" ? [] : (sheet.items ?? []),
    isReverse,
    imagePrefix: isReverse ? REVERSE_PREFIX : "",
    pictures: pictures.map((name) => name.replace(REVERSE_PREFIX, "")),
  };
}

function listBoxes({ defects, near_misses, items, mark, isReverse }) {
  const toBoxes = (kind, findings) => findings.map(({ box }) => ({ kind, box }));
  const rejectedItems = items.filter((item) => item.verdict === "reject");
  return [
    ...toBoxes("item", rejectedItems),
    ...toBoxes("defect", defects),
    ...toBoxes("near", near_misses ?? []),
    ...toBoxes("marked", isReverse ? [] : (mark?.defects ?? [])),
  ];
}

function renderSideSelector(sides, selectedSide, onSelect) {
  const options = Object.entries(sides).map(([side, result]) => [
    side,
    [
      formatLabel(side),
      result.page ? `, page ${formatCount(result.page)}` : "",
      h("small", formatReason(result.reason)),
    ],
  ]);
  return h(".sides", renderToggleGroup(options, selectedSide, onSelect));
}

const renderSection = (title, content) => content.length > 0 && [h("h2", title), content];

function renderResults(sheet, viewer, itemFilter) {
  return [
    sheet.items.length > 0 && renderItemGrid(sheet, viewer, itemFilter),
    sheet.items.length > 0
      ? renderSection("Findings on the whole sheet", renderFindings(sheet.defects, sheet, viewer))
      : renderFindings(sheet.defects, sheet, viewer),
    renderSection("Near misses", renderFindings(sheet.near_misses ?? [], sheet, viewer)),
    renderSection("Against the limits", renderGauges(sheet)),
    // Each item shows its own barcodes and fields.
    !sheet.items.length && [
      renderSection("Barcodes", renderBarcodes(sheet.barcode_results ?? [], viewer)),
      renderSection("Variable fields", renderFields(sheet.field_results ?? [], sheet, viewer)),
    ],
  ];
}

const renderRecord = (sheet) =>
  renderProperties([
    ["Went", formatLabel(sheet.outcome) + (sheet.pulled ? "; take it out of the stack" : "")],
    ["Time", formatTime(sheet.time)],
    ["Job", sheet.job && h("a", { href: `#sheets?job=${sheet.job}` }, `${sheet.job}`)],
    [
      "Page",
      sheet.page
        ? `${formatCount(sheet.page)}, copy ${formatCount(sheet.copy)}`
        : sheet.sequence === "stray" && "Matches no page",
    ],
    [
      "Mailpiece",
      sheet.piece &&
        h(
          "a",
          { href: `#mailpieces${buildQuery({ job: sheet.job, search: sheet.piece_id ?? sheet.piece })}` },
          sheet.piece_id ?? formatCount(sheet.piece),
        ),
    ],
    ["On the roll", sheet.web_m && `${sheet.web_m[0]} to ${sheet.web_m[1]} m`],
    ["Scan", sheet.sheet !== `${sheet.number}` && sheet.sheet],
    ["Barcode", !sheet.barcode_results?.length && sheet.barcodes?.join(", ")],
    ["Verdict in", sheet.decided_ms && splitDuration(sheet.decided_ms).join(" ")],
  ]);

/** `from` is the hash, without "#", of the view that the sheet was opened from. */
export async function renderSheetView({ number, from = "", ...itemPosition }, signal) {
  const path = `sheets/${encodeURIComponent(number)}`;
  const record = await fetchJson(path);
  const [originName, originQuery] = from.split("?");
  const originLink = Object.hasOwn(ORIGIN_LABELS, originName)
    ? h("a.button", { href: `#${from}` }, `← ${ORIGIN_LABELS[originName]}`)
    : h("a.button", { href: "#sheets" }, "← Sheets");
  const search = new URLSearchParams(originQuery);
  const itemFilter = {
    serial: search.get("serial") || search.get("barcode"),
    lane: search.get("lane"),
    ...itemPosition,
  };
  const stage = h(".stage");
  const sidebar = h("aside.card");
  let isLoading = !record.pictures.length;
  const renderStepLink = (label, sign, targetNumber) =>
    h(
      "a.button",
      {
        "aria-label": label,
        title: label,
        href: targetNumber && getSheetHash(targetNumber, { from }),
        "aria-disabled": `${!targetNumber}`,
      },
      sign,
    );

  function showSide(side) {
    const sheet = selectSide(record, side);
    const viewer = sheet.pictures.length ? createViewer(sheet) : null;
    const boxes = listBoxes(sheet);
    viewer?.setBoxes(boxes);
    setChildren(
      stage,
      viewer?.element ?? renderCard(null, renderPlaceholder(isLoading ? "Looking for its pictures…" : NO_IMAGES_TEXT)),
    );
    setChildren(
      sidebar,
      h(
        ".row.apart",
        originLink,
        h(
          ".choice",
          renderStepLink("Earlier reject", "‹", sheet.previous),
          renderStepLink("Later reject", "›", sheet.next),
        ),
      ),
      h(".row.apart", h("h1", `Sheet ${formatCount(sheet.number)}`), renderVerdictTag(sheet)),
      sheet.sides && renderSideSelector(sheet.sides, side, showSide),
      h(
        ".scroll",
        sheet.reason !== "ok" && h("p.verdict", h("b", formatReason(sheet.reason))),
        [sheet.detail, ...sheet.notices].filter(Boolean).map((text) => h("p.dim", formatSentence(text))),
        renderResults(sheet, viewer, itemFilter),
        renderRecord(sheet),
        sheet.pictures.includes("scan") && side !== "back" && renderApprovalPanel(sheet),
      ),
      // A mark's boxes are exported with the primary side's scan, so they can't be drawn on the other side.
      !isLoading && renderMarkPanel(sheet, sheet.isReverse ? null : viewer, boxes),
    );
  }

  showSide(record.primary_side);
  if (isLoading) {
    postJson(`${path}/keep`)
      .then(() => fetchJson(path))
      .then((updated) => Object.assign(record, updated))
      .finally(() => {
        isLoading = false;
        if (!signal.aborted) showSide(record.primary_side);
      });
  }
  return [stage, sidebar];
}
