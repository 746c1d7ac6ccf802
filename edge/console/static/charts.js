// Charts are stretched SVG. Labels are HTML overlays, so that their size is unaffected by the scaling.
import { getSheetHash } from "./api.js";
import { formatCount, formatLabel, formatTime, h, svg } from "./dom.js";

// A tap this close to a marker selects it.
const TAP_TOLERANCE_PX = 12;

const formatCssPercent = (value, total) => `${(100 * value) / total}%`;
const createStretchedSvg = (width, height, ...shapes) =>
  svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, shapes);

/** Returns the multiples of a step of 1, 2 or 5 × 10ⁿ in [low, high], with at most `maxIntervals` between them. */
function computeTicks(low, high, maxIntervals) {
  const minStep = (high - low) / maxIntervals;
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(minStep))).find((n) => n >= minStep);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => +((first + n) * step).toPrecision(6));
}

/** The y axis covers at least `minRange`, which is [low, high], so that noise does not look like drift. */
export function renderLineChart(points, measure, minRange) {
  const measuredPoints = points.filter((point) => measure in point.measures);
  const values = measuredPoints.map((point) => point.measures[measure]);
  const low = Math.min(minRange[0], ...values);
  const high = Math.max(minRange[1], ...values);
  const first = measuredPoints[0];
  const last = measuredPoints.at(-1);
  const scaleY = (value) => 100 - (100 * (value - low)) / (high - low);
  const scaleX = (point) => (100 * (point.sheet - first.sheet)) / (last.sheet - first.sheet || 1);
  const ticks = computeTicks(low, high, 4);
  return h(
    ".chart",
    h(
      ".plot",
      createStretchedSvg(
        100,
        100,
        ticks.map((tick) => svg("path.grid", { d: `M0 ${scaleY(tick)}H100` })),
        svg("path.trace", {
          d: `M${measuredPoints.map((point, n) => `${scaleX(point)} ${scaleY(values[n])}`).join("L")}h0`,
        }),
      ),
      ticks.map((tick) => h("span.tick", { style: { top: `${scaleY(tick)}%` } }, `${tick}`)),
    ),
    h(
      ".ends",
      [first, last].map((point) => h("span", { title: formatTime(point.time) }, `Sheet ${formatCount(point.sheet)}`)),
    ),
  );
}

/**
 * Returns the handlers that open the sheet of the marker nearest to a tap; of overlapping markers, the newest sheet's.
 * Each of `targets` is {marker, sheet, title}, and `row` and `lane` for a label or ticket.
 */
function createMapHandlers(targets) {
  const findTarget = ({ clientX, clientY }) =>
    targets
      .map((target) => {
        const { left, top, right, bottom } = target.marker.getBoundingClientRect();
        const dx = Math.max(0, left - clientX, clientX - right);
        return { ...target, distance: Math.hypot(dx, Math.max(0, top - clientY, clientY - bottom)) };
      })
      .filter(({ distance }) => distance <= TAP_TOLERANCE_PX)
      .sort((a, b) => a.distance - b.distance || b.sheet - a.sheet)[0];
  return {
    onpointerover: (event) => (event.currentTarget.title = findTarget(event)?.title ?? ""),
    onclick: (event) => {
      const target = findTarget(event);
      if (target) location.hash = getSheetHash(target.sheet, target);
    },
  };
}

export function renderDefectMap(defects, periodicDefects) {
  const [width, height] = ["page_width_mm", "page_height_mm"].map((side) =>
    Math.max(...defects.map((defect) => defect[side])),
  );
  const minMarkerMm = Math.max(width, height) / 90;
  const markers = defects.map((defect) => {
    const markerWidth = Math.max(defect.width_mm, minMarkerMm);
    const markerHeight = Math.max(defect.height_mm, minMarkerMm);
    // Opacity falls with size, so that a large defect does not hide small ones.
    const opacity = Math.max(0.1, Math.min(0.75, (8 * minMarkerMm) / Math.sqrt(markerWidth * markerHeight) / 3));
    return svg("rect.blot", {
      x: defect.x_mm - markerWidth / 2,
      y: defect.y_mm - markerHeight / 2,
      width: markerWidth,
      height: markerHeight,
      rx: minMarkerMm / 2,
      "fill-opacity": opacity,
    });
  });
  const targets = defects.map(({ sheet, kind, row, lane, serial }, index) => ({
    marker: markers[index],
    sheet,
    row,
    lane,
    title: [formatLabel(kind), `sheet ${sheet}`, lane && `lane ${lane}`, serial].filter(Boolean).join(", "),
  }));
  const guides = periodicDefects.map(({ x_mm, y_mm }) =>
    svg("path.guide", {
      d: (x_mm == null ? "" : `M${x_mm} 0V${height}`) + (y_mm == null ? "" : `M0 ${y_mm}H${width}`),
    }),
  );
  const paper = h(
    ".paper",
    createMapHandlers(targets),
    createStretchedSvg(width, height, markers, guides),
    computeTicks(0, height, 6).map((mm) => h("span.tick", { style: { top: formatCssPercent(mm, height) } }, `${mm}`)),
    computeTicks(0, width, 4).map((mm) =>
      h("span.tick.across", { style: { left: formatCssPercent(mm, width) } }, `${mm}`),
    ),
  );
  paper.style.setProperty("--shape", width / height);
  return h(".frame", paper);
}

/** The x axis is the position along the roll in m, and the y axis the position across it in mm. */
export function renderRollMap({ length_m, width_mm, defects, diverted, items = [] }) {
  const getExtent = (section) => ({
    x: section.from_m,
    width: Math.max(section.to_m - section.from_m, length_m / 250),
  });
  const targets = (items.length ? items : defects).map((defect) => ({
    marker: svg("rect.blot", {
      ...getExtent(defect),
      y: defect.left_mm,
      height: Math.max(defect.right_mm - defect.left_mm, width_mm / 40),
    }),
    sheet: defect.number,
    row: defect.row,
    lane: defect.lane,
    title: [
      `${formatLabel(defect.kind ?? defect.reason)} at ${defect.from_m} m`,
      defect.lane ? `lane ${defect.lane}` : `${defect.left_mm} mm from the left`,
      defect.serial,
    ]
      .filter(Boolean)
      .join(", "),
  }));
  return h(
    ".chart.roll",
    h(
      ".plot",
      createMapHandlers(targets),
      createStretchedSvg(
        length_m,
        width_mm,
        diverted.map((section) =>
          svg(
            "rect.diverted",
            { ...getExtent(section), height: width_mm },
            svg("title", `${formatLabel(section.reason)}: ${section.from_m} to ${section.to_m} m`),
          ),
        ),
        targets.map(({ marker }) => marker),
      ),
      computeTicks(0, width_mm, 4).map((mm) =>
        h("span.tick", { style: { top: formatCssPercent(mm, width_mm) } }, `${mm}`),
      ),
      computeTicks(0, length_m, 8).map((m) =>
        h("span.tick.across", { style: { left: formatCssPercent(m, length_m) } }, `${m} m`),
      ),
    ),
  );
}

export function renderBarChart(counts, formatKey) {
  const maxCount = Math.max(...Object.values(counts));
  return h(
    ".bars",
    Object.entries(counts).map(([key, sheetCount]) => [
      h("span", formatKey(key)),
      h(".track", h("i", { style: { width: formatCssPercent(sheetCount, maxCount) } })),
      h("b", formatCount(sheetCount)),
    ]),
  );
}
