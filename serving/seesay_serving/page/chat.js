// The conversation. What a user or the model wrote reaches the page only as text.

import { KeyWanted, streamAnswer } from "./api.js";
import { paint, readPhoto } from "./photo.js";

const PHOTO_SIZE = 1200;
const THUMBNAIL_SIZE = 240;

const $ = (selector, parent = document) => parent.querySelector(selector);
const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);
const percent = (weight) => `${(100 * weight).toFixed(weight < 0.0995 ? 1 : 0)}%`;

let photo = null;
let opening = Promise.resolve(); // of the photo chosen last
let turns = []; // the answered ones: { question, reply, row }
let asking = null; // aborts the request under way
let enlarged = 0; // the plain photo, or a look counted from 1
let key = "";

async function open(file) {
  try {
    photo = await readPhoto(file);
  } catch {
    return notify(`This browser cannot read ${file.name} as a picture. Try JPEG or PNG.`);
  }
  if (!$("#photo").hidden) $("#caption").value = ""; // it described the last photo
  $("#choose").hidden = true;
  $("#photo").hidden = $("#change").hidden = false;
  restart();
}

function restart() {
  asking?.abort();
  turns = [];
  $("#turns").replaceChildren();
  $("#restart").hidden = true;
  notify("");
  select(-1);
  $("#question").focus();
}

async function ask(question) {
  const row = copyOf("#turn");
  const answer = $(".answer", row);
  $(".question", row).textContent = question;
  row.ariaBusy = "true";
  keepAtEnd(() => $("#turns").append(row), true);
  notify("");
  setAsking(new AbortController());
  try {
    const reply = await request(question, (text) => keepAtEnd(() => answer.append(text)));
    const number = turns.push({ question, reply, row }) - 1;
    keepAtEnd(() => {
      answer.textContent = reply.answer;
      $(".note", row).textContent = notes(reply);
      select(number);
    });
    answer.onclick = () => select(number);
    answer.disabled = $("#restart").hidden = false;
    row.ariaBusy = "false";
  } catch (error) {
    row.remove();
    $("#question").value ||= question;
    if (!asking.signal.aborted) notify(`Not answered (${error.message})`);
  } finally {
    setAsking(null);
  }
}

async function request(question, onText) {
  const history = turns.map((turn) => ({ question: turn.question, answer: turn.reply.answer }));
  const body = { image: photo?.url, caption: $("#caption").value.trim(), history, question };
  while (true) {
    try {
      return await streamAnswer(body, key, asking.signal, onText);
    } catch (error) {
      if (!(error instanceof KeyWanted && (await askForKey()))) throw error;
    }
  }
}

async function askForKey() {
  const dialog = $("#sign-in");
  $("#key-label").textContent = key ? "That API key is wrong" : "This server wants an API key";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((closed) => (dialog.onclose = closed));
  key = dialog.returnValue && $("#key").value.trim();
  $("#key").value = "";
  return dialog.returnValue !== "";
}

function setAsking(controller) {
  asking = controller;
  if ($("#ask").contains(document.activeElement)) $("#question").focus(); // its button will hide
  $("#send").hidden = Boolean(asking);
  $("#stop").hidden = !asking;
}

function notes({ dropped_turns: dropped, cut_short: cutShort }) {
  const oldest = dropped === 1 ? "turn" : `${dropped} turns`;
  const noRoom = dropped ? `The model had no room for the oldest ${oldest}. ` : "";
  return noRoom + (cutShort ? "The answer was cut at the length limit." : "");
}

/** Shows what answer `number` attended to, or nothing for -1. */
function select(number) {
  const { attention, dropped_turns: dropped = 0 } = turns[number]?.reply ?? {};
  const weights = number > 0 ? (attention?.history ?? []) : [];
  showWeight($("#captioned"), weights[0]);
  turns.forEach(({ row }, n) => {
    $(".answer", row).ariaPressed = String(n === number);
    row.classList.toggle("dropped", n < dropped);
    showWeight(row, n < dropped ? undefined : weights[n + 1]);
  });
  if (photo) showLooks(attention?.looks ?? []);
}

function showWeight(row, weight) {
  const meter = Object.assign(document.createElement("meter"), { value: weight ?? 0 });
  meter.ariaLabel = "Attention";
  $(".weight", row).replaceChildren(...(weight === undefined ? [] : [meter, percent(weight)]));
}

function showLooks(looks) {
  const views = [undefined, ...looks];
  const choices = views.map((look, number) => {
    const choice = copyOf("#look");
    paint($("canvas", choice), photo, THUMBNAIL_SIZE, look);
    $(".stage", choice).textContent = look?.stage ?? "photo";
    $("small", choice).textContent = look ? `peak ${percent(Math.max(...look.weights))}` : "";
    $("input", choice).checked = views[enlarged] === look;
    $("input", choice).onchange = () => {
      enlarged = number;
      paint($("#photo"), photo, PHOTO_SIZE, look);
    };
    return choice;
  });
  $("#looks").replaceChildren(...(looks.length ? choices : []));
  paint($("#photo"), photo, PHOTO_SIZE, views[enlarged]);
}

/** Follows a growing chat, unless the user has scrolled back. */
function keepAtEnd(change, always = false) {
  const history = $("#history");
  const atEnd = history.scrollHeight - history.scrollTop - history.clientHeight < 40;
  change();
  if (atEnd || always) history.scrollTop = history.scrollHeight;
}

function notify(text) {
  $("#notice").textContent = text;
}

function take(event, [file]) {
  if (!file) return;
  event.preventDefault();
  opening = opening.then(() => open(file));
}

$("#ask").onsubmit = async (event) => {
  event.preventDefault();
  await opening;
  const question = $("#question").value.trim();
  if (!question || asking) return;
  $("#question").value = "";
  ask(question);
};
$("#stop").onclick = () => asking?.abort();
$("#restart").onclick = restart;
$("#choose").onclick = $("#change").onclick = () => $("#file").click();
$("#file").onchange = (event) => {
  take(event, event.target.files);
  event.target.value = ""; // so that the same file can be chosen again
};
document.addEventListener("paste", (event) => {
  const { types, files } = event.clipboardData;
  // Office programs copy a picture of their text along with it.
  if (!(types.includes("text/plain") && types.includes("text/html"))) take(event, files);
});
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
for (const type of ["dragleave", "drop"]) {
  document.addEventListener(type, () => document.body.classList.remove("dragging"));
}
document.addEventListener("drop", (event) => take(event, event.dataTransfer.files));
