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

  /** Whether what was fetched is the whole list. */
  hasAll(fetched) {
    return this.page === 1 && fetched.length <= this.size;
  }

  /** Draws the page's rows out of those fetched, and adds the links to its neighbours. */
  show(fetched, draw, total) {
    const rows = fetched.slice(0, this.size);
    const isPastTheEnd = this.page > 1 && !rows.length;
    return this.#withLinks(!isPastTheEnd && draw(rows), rows.length, fetched.length > this.size, total);
  }

  /** Adds those links to a page that is already drawn, for a list whose length is known. */
  around(drawn, rowCount, total) {
    return this.#withLinks(drawn, rowCount, this.offset + rowCount < total, total);
  }

  /** The address of the page that holds the row at `index`, opening at `fragment`. */
  addressOf(index, fragment) {
    const page = Math.floor(index / this.size) + 1;
    return page === this.page ? `#${fragment}` : this.#address(page, fragment);
  }

  #withLinks(drawn, rowCount, hasNext, total) {
    if (this.page === 1 && !hasNext) return drawn;
    if (!rowCount) return el("p.pager", "This page is past the end.", this.#link(1, "first", "First page"));
    const range = `${count(this.offset + 1)}–${count(this.offset + rowCount)}${total ? ` of ${count(total)}` : ""}`;
    const previous = this.page > 1 && this.#link(this.page - 1, "prev", "Previous");
    return [drawn, el("p.pager", range, previous, hasNext && this.#link(this.page + 1, "next", "Next"))];
  }

  #address(page, fragment) {
    return addressWith({ [this.parameter]: page > 1 ? page : null }, fragment);
  }

  #link(page, rel, label) {
    return el("a", { rel, href: this.#address(page, this.sectionId) }, label);
  }
}
