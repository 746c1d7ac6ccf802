import { clamp, h } from "./dom.js";

const MAX_TAP_PX = 4;

/** A box over an image. Its edges are fractions of the image's size. Classes keep its button on the image. */
export const renderBox = (kind, [left, top, right, bottom], ...children) =>
  h(
    `.box.${kind}.${left + right > 1 ? "right-half" : ""}.${top + bottom > 1 ? "lower-half" : ""}.${right - left > 0.5 ? "wide" : ""}`,
    {
      style: {
        left: `${100 * left}%`,
        top: `${100 * top}%`,
        width: `${100 * (right - left)}%`,
        height: `${100 * (bottom - top)}%`,
      },
    },
    children,
  );

/** Shows the box of the drag that `downEvent` starts. `finish` passes its edges to `onComplete` unless it is a tap. */
export function startBoxDrag(paper, downEvent, kind, onComplete) {
  const bounds = paper.getBoundingClientRect();
  const getPosition = (event) => [
    clamp((event.clientX - bounds.left) / bounds.width, 0, 1),
    clamp((event.clientY - bounds.top) / bounds.height, 0, 1),
  ];
  const getEdges = (event) => {
    const [x0, y0] = getPosition(downEvent);
    const [x1, y1] = getPosition(event);
    return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
  };
  let boxElement = paper.appendChild(renderBox(kind, getEdges(downEvent)));
  return {
    move(event) {
      const resized = renderBox(kind, getEdges(event));
      boxElement.replaceWith(resized);
      boxElement = resized;
    },
    cancel: () => boxElement.remove(),
    finish(event) {
      boxElement.remove();
      const [left, top, right, bottom] = getEdges(event);
      if ((right - left) * bounds.width > MAX_TAP_PX && (bottom - top) * bounds.height > MAX_TAP_PX)
        onComplete([left, top, right, bottom]);
    },
  };
}

/** A group of toggle buttons, of which exactly one is pressed. */
export function renderToggleGroup(options, selectedValue, onchange) {
  const buttons = options.map(([value, text]) =>
    h(
      "button",
      {
        type: "button",
        "aria-pressed": `${value === selectedValue}`,
        onclick: ({ currentTarget }) => {
          for (const button of buttons) button.ariaPressed = `${button === currentTarget}`;
          onchange(value);
        },
      },
      text,
    ),
  );
  return h(".choice", buttons);
}
