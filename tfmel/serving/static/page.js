// File and class names reach the document only through `textContent` and properties, so they stay text.
const CONCURRENT_REQUEST_COUNT = 2;

const getElement = (id) => document.getElementById(id);
const model = await (await fetch("model")).json();
const isMulticlass = model.task.name === "multiclass";
const [negativeClass, positiveClass] = model.task.classes;
const probabilityLabel = model.is_calibrated ? "Calibrated probability" : "Uncalibrated probability";
let results = []; // each has a `name`, a `card`, and later a `row` or an `error`
let queue = [];
let activeRequestCount = 0;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function formatPercent(probability) {
  if (probability < 0.0001) return "<0.01%";
  if (probability > 0.999) return ">99.9%";
  return `${(100 * probability).toFixed(probability < 0.1 ? 2 : 1)}%`;
}

function getOperatingPoint() {
  return model.operating_points[getElement("sensitivity").valueAsNumber];
}

// Returns the name of the predicted class, or null if the image gets no call.
function getCall(row) {
  if (row.is_ood) return null;
  if (isMulticlass) return row.target;
  const point = getOperatingPoint();
  return point ? (row.target >= point.threshold ? positiveClass : negativeClass) : null;
}

function describeResult({ row, error }) {
  if (error) return { state: "error", call: "Not scored", message: error };
  if (!row) return { state: "pending", message: "Scoring…" };
  if (row.is_ood) {
    const message = "This image is unlike those that the model was trained on, so it gets no call.";
    return { state: "ood", call: "Out of distribution", message };
  }
  const call = getCall(row);
  const explainedClass = isMulticlass ? call : positiveClass;
  const message = model.has_gradcam ? `Grad-CAM: red counts for ${explainedClass}, and blue against.` : "";
  if (isMulticlass) {
    const probabilities = Object.entries(row.probabilities).sort((first, second) => second[1] - first[1]);
    return { state: "scored", call, probability: `${probabilityLabel}:`, probabilities, message };
  }
  const probability = `${probabilityLabel} of ${positiveClass}: ${formatPercent(row.probability)}`;
  if (call === null) return { state: "scored", probability, message };
  const state = call === positiveClass ? "positive" : "negative";
  return { state, call: `${state === "positive" ? "Positive" : "Negative"} for ${positiveClass}`, probability, message };
}

function renderResult(result) {
  const { card, row } = result;
  const description = describeResult(result);
  card.className = `card ${description.state}`;
  for (const part of ["call", "probability", "message"]) {
    card.querySelector(`.${part}`).textContent = description[part] ?? "";
  }
  const entries = (description.probabilities ?? []).flatMap(([name, probability]) => [
    createElement("dt", { textContent: name }),
    createElement("dd", { textContent: formatPercent(probability) }),
  ]);
  card.querySelector("dl").replaceChildren(...entries);
  const image = card.querySelector("img");
  if (row?.overlay && image.hidden) {
    const alt = model.has_gradcam && !row.is_ood ? "The image beside its Grad-CAM overlay" : "The image";
    Object.assign(image, { src: row.overlay, alt, hidden: false });
  }
}

function renderStatus() {
  const rows = results.filter(({ row }) => row).map(({ row }) => row);
  const errorCount = results.filter(({ error }) => error).length;
  const pendingCount = results.length - rows.length - errorCount;
  const counts = [
    [rows.length, "scored"],
    [isMulticlass ? 0 : rows.filter((row) => getCall(row) === positiveClass).length, "positive"],
    [rows.filter((row) => row.is_ood).length, "out of distribution"],
    [errorCount, "not scored"],
    [pendingCount, "pending"],
  ];
  getElement("status").textContent = counts.filter(([count]) => count).map((entry) => entry.join(" ")).join(", ");
  getElement("download").disabled = !results.length || pendingCount > 0;
  getElement("clear").disabled = !results.length;
}

function renderOperatingPoint() {
  const { sensitivity, probability } = getOperatingPoint();
  const text = `${Math.round(100 * sensitivity)}%`;
  getElement("sensitivity-text").textContent = text;
  getElement("sensitivity").setAttribute("aria-valuetext", text);
  getElement("threshold-text").textContent =
    `Positive from a probability of ${formatPercent(probability)}. Chosen on the run's validation images.`;
  results.forEach(renderResult);
  renderStatus();
}

async function requestRow(file, metadata) {
  if (file.size > model.max_upload_bytes) {
    throw new Error(`The file is larger than the limit of ${model.max_upload_bytes / 1e6} MB.`);
  }
  const body = new FormData();
  body.append("files", file);
  for (const [name, value] of metadata) body.append(name, value);
  const response = await fetch("predict?overlay=true", { method: "POST", body }).catch(() => {
    throw new Error("The upload failed. Check that this is a readable file and that tfmel serve is running.");
  });
  const content = await response.json();
  if (!response.ok) throw new Error(content.detail);
  return content[0];
}

async function processQueue() {
  if (activeRequestCount >= CONCURRENT_REQUEST_COUNT) return;
  activeRequestCount += 1;
  while (queue.length) {
    const { result, file, metadata } = queue.shift();
    try {
      result.row = await requestRow(file, metadata);
    } catch (error) {
      result.error = error.message;
    }
    renderResult(result);
    renderStatus();
  }
  activeRequestCount -= 1;
}

function addFiles(files) {
  const metadata = [...getElement("metadata").elements].map(({ name, value }) => [name, value]);
  const added = [...files].map((file) => {
    const card = getElement("card").content.firstElementChild.cloneNode(true);
    const result = { name: file.name, card, metadata };
    card.querySelector("h2").textContent = file.name;
    renderResult(result);
    queue.push({ result, file, metadata });
    return result;
  });
  results.push(...added);
  getElement("results").prepend(...added.map(({ card }) => card));
  renderStatus();
  added.forEach(processQueue);
}

function formatCell(value) {
  if (typeof value !== "string") return String(value ?? "");
  // A leading quote keeps a spreadsheet from evaluating the text.
  return `"${value.replace(/^(?='*[=+\-@\t\r])/, "'").replaceAll('"', '""')}"`;
}

function downloadTable() {
  const classes = isMulticlass ? model.task.classes : [];
  const records = results.map(({ name, row, error, metadata }) => [
    ["image_name", row?.image_name ?? name],
    ...metadata,
    ["target", row?.target],
    ...classes.map((name) => [`pred_${name}`, row?.[`pred_${name}`]]),
    ...classes.map((name) => [`probability_${name}`, row?.probabilities[name]]),
    ...(isMulticlass ? [] : [["probability", row?.probability], ["sensitivity", getOperatingPoint()?.sensitivity]]),
    ["call", row && getCall(row)],
    ...["fold_std", "ood_score", "is_ood"].map((column) => [column, row?.[column]]),
    ["error", error],
  ]);
  const lines = [records[0].map(([header]) => header), ...records.map((record) => record.map(([, value]) => value))];
  const text = lines.map((cells) => `${cells.map(formatCell).join(",")}\n`).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  createElement("a", { href, download: "predictions.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href));
}

function createMetadataField({ name, categories }) {
  const options = ["", ...categories].map((value) => createElement("option", { value, textContent: value || "unknown" }));
  const field = categories.length
    ? createElement("select", { name }, ...options)
    : createElement("input", { name, inputMode: "decimal", placeholder: "unknown" });
  return createElement("label", {}, name, field);
}

document.title = `${model.name}: tfmel`;
getElement("name").textContent = model.name;
getElement("description").textContent = isMulticlass
  ? `Classifies images as ${model.task.classes.join(", ")}.`
  : `Scores images for ${positiveClass}.`;
getElement("notices").append(...model.notices.map((notice) => createElement("li", { textContent: notice })));
getElement("notices").hidden = !model.notices.length;
getElement("metadata").append(...model.metadata.map(createMetadataField));
getElement("metadata").hidden = !model.metadata.length;

if (model.operating_points.length) {
  const slider = getElement("sensitivity");
  slider.max = model.operating_points.length - 1;
  slider.value = model.operating_points.findIndex(({ sensitivity }) => sensitivity >= model.default_sensitivity);
  slider.addEventListener("input", renderOperatingPoint);
  getElement("operating-point").hidden = false;
  renderOperatingPoint();
}
getElement("files").addEventListener("change", ({ target }) => {
  addFiles(target.files);
  target.value = ""; // so that choosing the same file again is a change
});
getElement("files").disabled = false;
getElement("download").addEventListener("click", downloadTable);
getElement("clear").addEventListener("click", () => {
  results = [];
  queue = [];
  getElement("results").replaceChildren();
  renderStatus();
});
// The whole page accepts a drop, since the browser would otherwise navigate to the file and lose the results.
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") addFiles(event.dataTransfer.files);
  });
}
