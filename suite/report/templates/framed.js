// MLflow shows this page in a sandboxed frame, which may neither follow a link nor open a window.
if (self !== top) {
  for (const link of document.querySelectorAll("a")) {
    const address = link.getAttribute("href");
    if (address.startsWith("#")) {
      link.addEventListener("click", (event) => {
        event.preventDefault();
        scrollBy(0, document.getElementById(address.slice(1)).getBoundingClientRect().top);
      });
    } else {
      const text = Object.assign(document.createElement("code"), { className: "address", textContent: address });
      link.replaceWith(`${link.textContent}. A link cannot open from this pane, so copy its address: `, text);
    }
  }
}
