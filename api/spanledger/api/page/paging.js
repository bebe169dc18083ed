// One list's page, whose number is a parameter of the address.
import { addressWith, query } from "./address.js";
import { el } from "./dom.js";
import { count } from "./format.js";

export class Paging {
  constructor(parameter, size, sectionId) {
    Object.assign(this, { parameter, size, sectionId });
    this.page = Math.max(Number.parseInt(query.get(parameter), 10) || 1, 1);
    this.offset = (this.page - 1) * size;
    // The extra row tells whether there is a next page.
    this.request = { limit: size + 1, offset: this.offset };
  }

  /** This page of a whole list, as the API would answer `request`. */
  cut(list) {
    return list.slice(this.offset, this.offset + this.request.limit);
  }

  /** Draws the page's rows out of those fetched, and adds the links to its neighbours. */
  show(fetched, draw, total) {
    const rows = fetched.slice(0, this.size);
    const hasNext = fetched.length > this.size;
    if (this.page === 1 && !hasNext) return draw(rows);
    if (!rows.length) return el("p.pager", "This page is past the end.", this.#link(1, "first", "First page"));
    const range = `${count(this.offset + 1)}–${count(this.offset + rows.length)}${total ? ` of ${count(total)}` : ""}`;
    const previous = this.page > 1 && this.#link(this.page - 1, "prev", "Previous");
    return [draw(rows), el("p.pager", range, previous, hasNext && this.#link(this.page + 1, "next", "Next"))];
  }

  #link(page, rel, label) {
    return el("a", { rel, href: addressWith({ [this.parameter]: page > 1 ? page : null }, this.sectionId) }, label);
  }
}
