// Pans and zooms pages with a mouse or by touch, and draws boxes on them.
import { clamp, h } from "./dom.js";
import { renderToggleGroup, startBoxDrag } from "./drawing.js";

const MAX_ZOOM = 24;
const ZOOM_STEP = 1.6;
const WHEEL_DELTA_PER_DOUBLING = 300;
// A selected box is enlarged to this fraction of the frame, up to MAX_BOX_ZOOM.
const BOX_FRAME_FRACTION = 0.6;
const MAX_BOX_ZOOM = 6;
const TOOLS = [
  ["pan", "Move"],
  ["draw", "Draw"],
];

/** Returns the centroid of `points`, and their mean distance from it. */
function measurePoints(points) {
  const computeMean = (getValue) => points.reduce((sum, point) => sum + getValue(point), 0) / points.length;
  const x = computeMean((point) => point.clientX);
  const y = computeMean((point) => point.clientY);
  return { x, y, spread: computeMean((point) => Math.hypot(point.clientX - x, point.clientY - y)) };
}

/** All frames inside `container` share one zoom factor and one centre, which is in fractions of the page. */
export function createViewport(container) {
  const state = { zoom: 1, x: 0.5, y: 0.5 };
  const fitButton = h("button", { title: "Fit", onclick: () => updateState({ zoom: 1 }) });
  let drawing = null;

  function updateState(change) {
    Object.assign(state, change);
    state.zoom = clamp(state.zoom, 1, MAX_ZOOM);
    const maxOffset = 0.5 - 0.5 / state.zoom ** 2;
    for (const axis of ["x", "y"]) state[axis] = clamp(state[axis], 0.5 - maxOffset, 0.5 + maxOffset);
    for (const [name, value] of Object.entries(state)) container.style.setProperty(`--${name}`, value);
    fitButton.textContent = `${state.zoom.toFixed(1)}×`;
  }

  /** Returns `transform(point, factor)`, which zooms by `factor` and moves what was under `origin` to `point`. */
  function startTransform(paper, origin) {
    const start = { ...state };
    const { left, top, width, height } = paper.getBoundingClientRect();
    return (point, factor) => {
      const scale = clamp(start.zoom * factor, 1, MAX_ZOOM) / start.zoom;
      const computeCentre = (axis, edge, size) => {
        const anchor = (origin[axis] - edge) / size;
        return anchor + (start[axis] - anchor - (point[axis] - origin[axis]) / size) / scale;
      };
      updateState({ zoom: start.zoom * scale, x: computeCentre("x", left, width), y: computeCentre("y", top, height) });
    };
  }

  function renderFrame(paper) {
    const pointers = new Map();
    let boxDrag = null;
    let applyGesture = null;

    function restartGesture() {
      if (!pointers.size) return;
      const origin = measurePoints([...pointers.values()]);
      const transform = startTransform(paper, origin);
      applyGesture = (point) => transform(point, origin.spread ? point.spread / origin.spread : 1);
    }

    function onpointerdown(event) {
      if (event.button !== 0 || event.target.closest("button")) return;
      frame.setPointerCapture(event.pointerId);
      pointers.set(event.pointerId, event);
      // A second finger turns a box drag into a pinch.
      boxDrag?.cancel();
      const isDrawing = pointers.size === 1 && drawing?.tool === "draw" && paper.classList.contains("drawable");
      boxDrag = isDrawing ? startBoxDrag(paper, event, drawing.getKind(), drawing.onComplete) : null;
      restartGesture();
    }

    function onpointermove(event) {
      if (!pointers.has(event.pointerId)) return;
      pointers.set(event.pointerId, event);
      if (boxDrag) boxDrag.move(event);
      else applyGesture(measurePoints([...pointers.values()]));
    }

    function releasePointer(event) {
      if (!pointers.delete(event.pointerId)) return;
      if (event.type === "pointerup") boxDrag?.finish(event);
      else boxDrag?.cancel();
      boxDrag = null;
      restartGesture();
    }

    function onwheel(event) {
      event.preventDefault();
      const point = measurePoints([event]);
      startTransform(paper, point)(point, 2 ** (-event.deltaY / WHEEL_DELTA_PER_DOUBLING));
    }

    // Otherwise Chromium treats a quick drag as a fling despite `touch-action`, and discards the next tap to stop it.
    const ontouchstart = (event) => event.target.closest("button") || event.preventDefault();
    const handlers = { onpointerdown, onpointermove, onwheel, ontouchstart };
    const frame = h(
      ".frame.zoomable",
      { ...handlers, onpointerup: releasePointer, onpointercancel: releasePointer },
      paper,
    );
    return frame;
  }

  /** Enables drawing on `.drawable` papers, and returns the tool selector. On a touch screen a drag pans at first. */
  function enableDrawing(getKind, onComplete) {
    const selectTool = (tool) => {
      drawing = { tool, getKind, onComplete };
      container.classList.toggle("drawing", tool === "draw");
    };
    selectTool(navigator.maxTouchPoints > 0 ? "pan" : "draw");
    return renderToggleGroup(TOOLS, drawing.tool, selectTool);
  }

  const zoomToBox = ([left, top, right, bottom]) =>
    updateState({
      zoom: Math.min(MAX_BOX_ZOOM, BOX_FRAME_FRACTION / Math.max(right - left, bottom - top)),
      x: (left + right) / 2,
      y: (top + bottom) / 2,
    });
  const renderZoomButton = (label, sign, factor) =>
    h("button", { "aria-label": label, onclick: () => updateState({ zoom: state.zoom * factor }) }, sign);
  const zoomControls = h(
    ".choice",
    renderZoomButton("Zoom out", "−", 1 / ZOOM_STEP),
    fitButton,
    renderZoomButton("Zoom in", "+", ZOOM_STEP),
  );
  updateState({});
  return { renderFrame, enableDrawing, zoomToBox, zoomControls };
}
