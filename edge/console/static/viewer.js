// The viewer for a sheet's images.
import { h, setChildren } from "./dom.js";
import { renderBox, renderToggleGroup } from "./drawing.js";
import { createViewport } from "./viewport.js";

const MODES = [
  ["side", "Side by side"],
  ["blink", "Blink"],
  ["overlay", "Overlay"],
];
const CAPTIONS = { page: "Page", scan: "Scan", boxed: "Page and scan" };
// Persists between sheets, for stepping through rejects.
let mode = "side";

export const getImageUrl = (sheet, name) => `api/sheets/${sheet.number}/${sheet.imagePrefix}${name}.jpg`;
export const isRegistered = (sheet) => sheet.pictures.includes("overlay");

/** Returns the viewer. All boxes are [left, top, right, bottom] in page pixels. */
export function createViewer(sheet) {
  const [width, height] = sheet.page_px ?? [1, 1];
  const toFractions = (edges) => edges.map((edge, index) => edge / (index % 2 ? height : width));
  const toPixels = (edges) =>
    edges.map((edge, index) => (index < 2 ? Math.floor : Math.ceil)(edge * (index % 2 ? height : width)));
  const panes = h(".panes");
  const viewport = createViewport(panes);
  let boxes = [];

  function renderPane(caption, ...names) {
    // Boxes apply only to the page and to images that are registered to it.
    const isInPageCoordinates = sheet.page_px && (isRegistered(sheet) || names[0] === "page");
    const paper = h(
      `.paper.${isInPageCoordinates ? "drawable" : ""}`,
      names.map((name) =>
        h(`img.${name}`, {
          src: getImageUrl(sheet, name),
          alt: CAPTIONS[name] ?? "Overlay",
          draggable: "false",
          onload: ({ target }) => paper.style.setProperty("--shape", target.naturalWidth / target.naturalHeight),
        }),
      ),
    );
    paper.style.setProperty("--shape", width / height);
    return h(".pane", h("h2", caption), viewport.renderFrame(paper));
  }

  function selectMode(selectedMode) {
    panes.dataset.mode = selectedMode;
    if (!sheet.pictures.includes("scan")) {
      setChildren(panes, renderPane(CAPTIONS.boxed, "boxed"));
    } else if (!sheet.pictures.includes("page")) {
      setChildren(panes, renderPane("Scan, as it came", "scan"));
    } else if (selectedMode === "overlay") {
      setChildren(
        panes,
        renderPane([h("span.key.added", "Ink added"), h("span.key.missing", "Ink missing")], "overlay"),
      );
    } else if (selectedMode === "blink") {
      setChildren(panes, renderPane([h("span.page", "Page"), h("span.scan", "Scan")], "page", "scan"));
    } else {
      const scanCaption = isRegistered(sheet) ? "Scan" : "Scan, as it came";
      setChildren(panes, renderPane("Page", "page"), renderPane(scanCaption, "scan"));
    }
    setBoxes(boxes);
  }

  /** Each of `newBoxes` is {kind, box}, where `kind` is a CSS class. With `onRemove`, it gets a button. */
  function setBoxes(newBoxes) {
    boxes = newBoxes;
    for (const boxElement of panes.querySelectorAll(".box")) boxElement.remove();
    for (const paper of panes.querySelectorAll(".paper.drawable")) {
      paper.append(
        ...boxes.map(({ kind, box, onRemove }) =>
          renderBox(
            kind,
            toFractions(box),
            onRemove && h("button.remove", { "aria-label": "Remove the box", onclick: onRemove }, "×"),
          ),
        ),
      );
    }
  }

  selectMode(isRegistered(sheet) ? mode : "side");
  const modeSelector = isRegistered(sheet)
    ? renderToggleGroup(MODES, mode, (selectedMode) => selectMode((mode = selectedMode)))
    : h("span");
  return {
    element: h("section.card.viewer", h(".row.apart", modeSelector, viewport.zoomControls), panes),
    setBoxes,
    zoomToBox: (box) => viewport.zoomToBox(toFractions(box)),
    enableDrawing: (onBoxDrawn) =>
      viewport.enableDrawing(
        () => "marked",
        (edges) => onBoxDrawn(toPixels(edges)),
      ),
  };
}
