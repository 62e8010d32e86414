const [search, filter, shown] = ["search", "filter", "shown"].map((id) => document.getElementById(id));
const cards = [...document.querySelectorAll("article")].map((element) => ({
  element,
  text: element.textContent.toLowerCase(),
  tags: element.dataset.tags.split("|"),
}));

function update() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const { element, text, tags } of cards) {
    element.hidden = !words.every((word) => text.includes(word)) || (filter.value !== "" && !tags.includes(filter.value));
  }
  shown.textContent = `${cards.filter((card) => !card.element.hidden).length} shown`;
}

search.addEventListener("input", update);
filter.addEventListener("input", update);
update();
