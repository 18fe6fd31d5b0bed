for (const section of document.querySelectorAll("section.alerts")) {
  const IN_A_PAGE = 20;
  const [search, alerted, count, more] = ["alert-search", "alerted-only", "alert-count", "alert-more"].map((id) => section.querySelector(`[id^="${id}"]`));
  const printed = section.querySelector(".printed");
  const streams = [...section.querySelectorAll("details")].map((element) => ({
    element,
    texts: [...element.querySelectorAll("[data-searched]")].map((each) => each.textContent.normalize()),
  }));
  const show = (most) => {
    const query = search.value.trim().normalize();
    const pattern = patternOf(query);
    const found = streams.filter(({ element, texts }) => (!alerted.checked || element.dataset.delay > 0) && texts.some((text) => text.search(pattern) >= 0));
    for (const { element } of streams) Object.assign(element, { hidden: true, ontoggle: null });
    for (const { element } of found.slice(0, most)) element.hidden = false;
    if (query && found.length) found[0].element.open = true;
    count.textContent = `${found.length} of ${streams.length} people`;
    const filters = [query && `the search \u201c${query}\u201d`, alerted.checked && "alerted only"].filter(Boolean);
    const shown = found.slice(0, most).map(({ element }) => element);
    const notePrinted = () => { printed.textContent = printedNote(shown, found.length, Number(printed.dataset.bags), filters, "people"); };
    for (const element of shown) element.ontoggle = notePrinted;
    notePrinted();
    more.hidden = found.length <= most;
    more.onclick = () => show(most + IN_A_PAGE);
  };
  search.oninput = alerted.onchange = () => show(IN_A_PAGE);
  show(IN_A_PAGE);
}
