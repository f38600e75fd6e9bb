// Two renderers with the same methods, one for a canvas and one for an SVG file, so that the page,
// the PNG and the SVG all show one drawing. A box is {left, top, width, height}.
//
//   text(text, x, y, {colour, align, isRotated, size, isBold})  y is the middle of the line
//   rectangle(box, {fill, stroke, strokeWidth})
//   path(data, {fill, stroke})                                  data as in SVG
//   cells(matrix, scale, theme, box)                            NaN is left transparent

import { SVG_NAMESPACE, element, fill } from "../dom.js";
import { at, maxPool } from "../matrix.js";
import { coloursOf, levelOf, pageTheme } from "./colours.js";

// resvg draws no text unless a family is installed, so the usual ones of Linux are named too.
const FONT_FAMILY = "Helvetica, Arial, 'Liberation Sans', 'DejaVu Sans', sans-serif";
const FONT_SIZE = 12;
const BASELINE = 0.35; // below the middle of a line, in font sizes
const MAX_VECTOR_CELLS = 100 * 100; // more go into an SVG as one picture
const PICTURE_PIXEL_RATIO = 4;
const XLINK_NAMESPACE = "http://www.w3.org/1999/xlink"; // older renderers know no plain href

const fontOf = (size, isBold) => `${isBold ? "bold" : ""} ${size}px ${FONT_FAMILY}`;
const ruler = element("canvas").getContext("2d");

export function widthOf(text, isBold = false) {
  ruler.font = fontOf(FONT_SIZE, isBold);
  return ruler.measureText(text).width;
}

/** Paints a matrix on a canvas, with a pixel for each value. */
export function paintPixels(canvas, { rows, columns, values }, scale, theme = pageTheme()) {
  const colormap = theme[scale.colormap];
  const image = new ImageData(columns, rows);
  for (let i = 0; i < values.length; i++) {
    if (Number.isNaN(values[i])) continue;
    const colour = colormap[levelOf(scale, values[i])];
    image.data[4 * i] = colour[0];
    image.data[4 * i + 1] = colour[1];
    image.data[4 * i + 2] = colour[2];
    image.data[4 * i + 3] = 255;
  }
  canvas.width = columns;
  canvas.height = rows;
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/**
 * The matrix as a picture of `width` by `height` whole pixels, in which no row or column is lost.
 */
function pictureOf(matrix, scale, theme, width, height) {
  const pixels = paintPixels(element("canvas"), maxPool(matrix, height, width), scale, theme);
  const picture = element("canvas", { width, height });
  const context = picture.getContext("2d");
  context.imageSmoothingEnabled = false;
  context.drawImage(pixels, 0, 0, width, height);
  return picture;
}

const outlineOf = ({ left, top, width, height }) => `M${left},${top}h${width}v${height}h${-width}z`;

export function canvasRenderer(canvas, width, height, pixelRatio) {
  canvas.width = Math.round(width * pixelRatio);
  canvas.height = Math.round(height * pixelRatio);
  const context = canvas.getContext("2d");
  context.scale(pixelRatio, pixelRatio);

  function path(data, { fill, stroke, strokeWidth = 1 }) {
    const outline = new Path2D(data);
    Object.assign(context, { fillStyle: fill, strokeStyle: stroke, lineWidth: strokeWidth });
    if (fill) context.fill(outline);
    if (stroke) context.stroke(outline);
  }

  return {
    path,
    rectangle: (box, style) => path(outlineOf(box), style),
    text(text, x, y, { colour, align = "start", isRotated, size = FONT_SIZE, isBold }) {
      context.save();
      context.translate(x, y);
      if (isRotated) context.rotate(-Math.PI / 2);
      context.font = fontOf(size, isBold);
      context.textAlign = align.replace("middle", "center");
      context.fillStyle = colour;
      context.fillText(text, 0, BASELINE * size);
      context.restore();
    },
    cells(matrix, scale, theme, box) {
      const toPixels = (length) => Math.round(length * pixelRatio);
      const [left, top] = [box.left, box.top].map(toPixels);
      const [width, height] = [box.width, box.height].map((side) => Math.max(1, toPixels(side)));
      context.save();
      context.resetTransform();
      context.drawImage(pictureOf(matrix, scale, theme, width, height), left, top);
      context.restore();
    },
  };
}

/** The SVG renderer. It also has `finish()`, which returns the file's text. */
export function svgRenderer(width, height) {
  // A document of its own, in which the browser loads no picture.
  const file = document.implementation.createDocument(SVG_NAMESPACE, "svg");
  const viewBox = `0 0 ${width} ${height}`;
  const font = { "font-family": FONT_FAMILY, "font-size": FONT_SIZE };
  const root = fill(file.documentElement, { width, height, viewBox, ...font }, []);
  const rounded = (number) => Number(number.toFixed(2));

  function add(parent, tag, attributes, ...children) {
    const node = fill(file.createElementNS(SVG_NAMESPACE, tag), attributes, children);
    parent.append(node, "\n");
    return node;
  }

  function path(data, { fill = "none", stroke, strokeWidth }) {
    add(root, "path", { d: data, fill, stroke, "stroke-width": strokeWidth });
  }

  function vectorCells(matrix, scale, theme, box) {
    const stretch = `scale(${box.width / matrix.columns} ${box.height / matrix.rows})`;
    const transform = `translate(${box.left} ${box.top}) ${stretch}`;
    const group = add(root, "g", { transform, "shape-rendering": "crispEdges" });
    for (let y = 0; y < matrix.rows; y++) {
      for (let x = 0; x < matrix.columns; x++) {
        const value = at(matrix, y, x);
        if (Number.isNaN(value)) continue;
        const { ground } = coloursOf(scale, value, theme);
        add(group, "rect", { x, y, width: 1, height: 1, fill: ground });
      }
    }
  }

  /**
   * Embeds the cells as one picture. Some viewers smooth every picture, so each cell gets many
   * pixels, and only its edge can blur.
   */
  function pictureCells(matrix, scale, theme, box) {
    const enlarged = (count, length) => count * Math.ceil((PICTURE_PIXEL_RATIO * length) / count);
    const width = enlarged(matrix.columns, box.width);
    const height = enlarged(matrix.rows, box.height);
    const image = add(root, "image", {
      x: box.left,
      y: box.top,
      width: box.width,
      height: box.height,
      preserveAspectRatio: "none",
      "image-rendering": "optimizeSpeed",
    });
    const picture = pictureOf(matrix, scale, theme, width, height);
    image.setAttributeNS(XLINK_NAMESPACE, "xlink:href", picture.toDataURL());
  }

  return {
    path,
    rectangle: (box, style) => path(outlineOf(box), style),
    text(text, x, y, { colour, align, isRotated, size = FONT_SIZE, isBold }) {
      const turn = isRotated ? " rotate(-90)" : "";
      const attributes = {
        transform: `translate(${rounded(x)} ${rounded(y)})${turn}`,
        y: rounded(BASELINE * size),
        fill: colour,
        "text-anchor": align,
        "font-size": size,
        "font-weight": isBold && "bold",
      };
      add(root, "text", attributes, text);
    },
    cells(matrix, ...how) {
      if (matrix.values.length <= MAX_VECTOR_CELLS) vectorCells(matrix, ...how);
      else pictureCells(matrix, ...how);
    },
    finish: () => new XMLSerializer().serializeToString(file),
  };
}
