"use strict";
const list = document.getElementById("operators");
const detail = document.getElementById("detail");
const rows = list ? [...list.querySelectorAll("button")] : [];
const copyOf = (id) => document.getElementById(id).content.cloneNode(true);

function select(number, reveal) {
  const row = rows[number];
  if (!row) return;
  for (const other of rows) other.setAttribute("aria-pressed", other === row);
  detail.replaceChildren(copyOf(`operator-${number}`));
  for (const place of detail.querySelectorAll("[data-picture]")) {
    place.append(copyOf(`picture-${place.dataset.picture}`));
  }
  if (reveal) list.scrollTop = (number + 0.5) * row.offsetHeight - list.clientHeight / 2;
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-row]");
  if (!target) return;
  event.preventDefault();
  const linked = target.tagName === "A";
  select(Number(target.dataset.row), linked);
  if (linked) detail.scrollIntoView({ block: "nearest" });
});

list?.addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const next = step && rows[rows.indexOf(event.target) + step];
  if (!next) return;
  event.preventDefault();
  next.focus();
  next.click();
});

select(rows.findIndex((row) => "costliest" in row.dataset), true);
