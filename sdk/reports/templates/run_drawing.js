// Creates elements, and draws the images and outlines that row_details.py encodes.
"use strict";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const CORNER_RADIUS_FRACTION = 0.02; // of the longer edge of the visible part
const BADGE_RADIUS_FRACTION = 0.022;

// User text is only ever inserted as text nodes.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Returns the path data of a polygon [x0, y0, x1, y1, ...] whose edges are horizontal or vertical.
function formatPolygon(coordinates, cornerRadius) {
  const cornerCount = coordinates.length / 2;
  const getCorner = (index) => coordinates.slice(2 * (index % cornerCount), 2 * (index % cornerCount) + 2);
  const moveToward = (start, end) => start.map((value, axis) => {
    const distance = end[axis] - value;
    return value + Math.sign(distance) * Math.min(Math.abs(distance) / 2, cornerRadius);
  });
  let path = "";
  for (let index = 1; index <= cornerCount; index++) {
    const corner = getCorner(index);
    path += `${path ? "L" : "M"}${moveToward(corner, getCorner(index - 1))}`;
    path += `Q${corner} ${moveToward(corner, getCorner(index + 1))}`;
  }
  return `${path}Z`;
}

// `strength` is in [0, 1]: a weaker region has a thinner outline and less tint.
function createOutline({ outline, color, strength }, cornerRadius, lineWidth) {
  const d = outline.map((polygon) => formatPolygon(polygon, cornerRadius)).join("");
  const width = 1 + (lineWidth - 1) * strength;
  const shared = { d, "vector-effect": "non-scaling-stroke", "stroke-opacity": 0.75 + 0.25 * strength };
  const border = createSvgElement("path", { ...shared, fill: "none", stroke: "#0008", "stroke-width": width + 2 });
  const tint = { fill: color, "fill-opacity": run.hasPeaksOnly ? 0 : 0.02 + 0.18 * strength };
  const line = createSvgElement("path", { ...shared, ...tint, stroke: color, "stroke-width": width });
  return createSvgElement("g", {}, border, line);
}

// Shows the part `crop` of an image, with the markers' outlines. Sets each marker's `element`.
function createImageView({ url, size: [width, height] }, crop, markers, description, lineWidth = 2) {
  const [x0, y0, x1, y1] = crop ?? [0, 0, width, height];
  const cornerRadius = CORNER_RADIUS_FRACTION * Math.max(x1 - x0, y1 - y0);
  for (const marker of markers) marker.element = createOutline(marker, cornerRadius, lineWidth);
  return createSvgElement(
    "svg",
    { viewBox: `${x0} ${y0} ${x1 - x0} ${y1 - y0}`, role: "img", "aria-label": description },
    createSvgElement("image", { href: url, width, height, preserveAspectRatio: "none" }),
    ...markers.toSorted((first, second) => first.strength - second.strength).map((marker) => marker.element),
  );
}

function createPatchViews(strip, color) {
  const edgeLength = strip.size[1];
  const views = strip.outlines.map((outline, index) => {
    const left = index * edgeLength;
    const marker = { outline, color, strength: 0.7 };
    const view = createImageView(strip, [left, 0, left + edgeLength, edgeLength], [marker], "A training patch");
    marker.element.setAttribute("transform", `translate(${left})`);
    return view;
  });
  return createElement("div", { className: "patches" }, ...views);
}

// Numbers the markers of an image view. The centers come from `position_badges` in regions.py.
function addBadges(view, markers, size) {
  const radius = BADGE_RADIUS_FRACTION * Math.max(...size);
  markers.forEach(({ badge: [x, y, targetX, targetY], color }, index) => view.append(
    createSvgElement("line", { x1: x, y1: y, x2: targetX, y2: targetY, stroke: color }),
    createSvgElement("circle", { cx: x, cy: y, r: radius, fill: color, stroke: "#1c2026" }),
    createSvgElement("text", { x, y, dy: "0.35em", "text-anchor": "middle", "font-size": 1.3 * radius }, index + 1),
  ));
}
