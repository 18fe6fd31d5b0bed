{
  const IN_A_PAGE = 20;
  const [search, alerted, count, more] = ["alert-search", "alerted-only", "alert-count", "alert-more"].map((id) => document.getElementById(id));
  const plain = (text) => text.toLowerCase().replace(/[\u2018\u2019]/g, "'").replace(/\s+/g, " ").trim();
  const streams = [...document.querySelectorAll("#alerts details")].map((element) => ({
    element,
    texts: [...element.querySelectorAll("[data-searched]")].map((each) => plain(each.textContent)),
  }));
  const show = (most) => {
    const query = plain(search.value);
    const found = streams.filter(({ element, texts }) => (!alerted.checked || element.dataset.delay > 0) && texts.some((text) => text.includes(query)));
    for (const { element } of streams) element.hidden = true;
    for (const { element } of found.slice(0, most)) element.hidden = false;
    if (query && found.length) found[0].element.open = true;
    count.textContent = `${found.length} of ${streams.length} bags`;
    more.hidden = found.length <= most;
    more.onclick = () => show(most + IN_A_PAGE);
  };
  search.oninput = alerted.onchange = () => show(IN_A_PAGE);
  show(IN_A_PAGE);
}
