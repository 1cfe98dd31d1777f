// Reads a photo, and paints attention over it as `seesay ask --explain` does.

const MOST_PIXELS = 2e6; // the photo travels with each question, and models see far fewer
const MOST_LOSSLESS_PIXELS = 5e5;
const MOST_ASPECT = 3;
const VIRIDIS = [
  [68, 1, 84], [71, 44, 123], [58, 82, 139], [44, 114, 142], [32, 144, 140],
  [40, 174, 127], [94, 201, 97], [173, 220, 48], [253, 231, 36],
];
const HEAT_OPACITY = 0.6;

/** The server gets the very pixels that are shown: upright, opaque, and without metadata. */
export async function readPhoto(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (bitmap.width * bitmap.height)));
  const pixels = document.createElement("canvas");
  const pen = start(pixels, bitmap.width * scale, bitmap.height * scale);
  pen.fillStyle = "white";
  pen.fillRect(0, 0, pixels.width, pixels.height);
  pen.drawImage(bitmap, 0, 0, pixels.width, pixels.height);
  bitmap.close();
  const small = pixels.width * pixels.height <= MOST_LOSSLESS_PIXELS;
  return { pixels, url: pixels.toDataURL(small ? "image/png" : "image/jpeg", 0.92) };
}

/** Paints the photo with a longer side of `size`, under `look` if there is one. */
export function paint(canvas, { pixels }, size, look) {
  const aspect = Math.min(Math.max(pixels.width / pixels.height, 1 / MOST_ASPECT), MOST_ASPECT);
  const pen = start(canvas, size * Math.min(aspect, 1), size / Math.max(aspect, 1));
  const { width, height } = canvas;
  pen.drawImage(pixels, 0, 0, width, height);
  if (!look) return;
  pen.globalCompositeOperation = "saturation"; // grey, so that only attention has a colour
  pen.fillRect(0, 0, width, height);
  pen.globalCompositeOperation = "source-over";
  pen.globalAlpha = HEAT_OPACITY;
  pen.drawImage(heat(look, width, height), 0, 0);
}

/** Each pixel has the colour of the heaviest box that holds it. */
function heat({ boxes, weights }, width, height) {
  const pen = start(document.createElement("canvas"), width, height);
  const peak = Math.max(...weights) || 1;
  pen.fillStyle = colour(0);
  pen.fillRect(0, 0, width, height);
  for (const row of [...weights.keys()].sort((a, b) => weights[a] - weights[b])) {
    const [x0, y0, x1, y1] = boxes[row].map((share, n) => Math.round(share * (n % 2 ? height : width)));
    pen.fillStyle = colour(weights[row] / peak);
    pen.fillRect(x0, y0, x1 - x0, y1 - y0);
  }
  return pen.canvas;
}

function colour(share) {
  const place = share * (VIRIDIS.length - 1);
  const [low, high] = [VIRIDIS[Math.floor(place)], VIRIDIS[Math.ceil(place)]];
  return `rgb(${low.map((channel, n) => channel + (high[n] - channel) * (place % 1)).join(" ")})`;
}

function start(canvas, width, height) {
  canvas.width = Math.ceil(width);
  canvas.height = Math.ceil(height);
  return Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
}
