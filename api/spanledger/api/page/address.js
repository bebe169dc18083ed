// The query string holds all of a view's state.
export const query = new URLSearchParams(location.search);

/** `true` gives a bare key. Absent and empty values are left out. */
export function address(parameters) {
  const pairs = Object.entries(parameters)
    .filter(([, value]) => value != null && value !== "")
    .map(([key, value]) => encodeURIComponent(key) + (value === true ? "" : `=${encodeURIComponent(value)}`));
  return `?${pairs.join("&")}`;
}

/** This view's address with some parameters changed, opening at one of its sections. */
export function addressWith(changes, sectionId) {
  const current = Object.fromEntries([...query].map(([key, value]) => [key, value || true]));
  return address({ ...current, ...changes }) + (sectionId ? `#${sectionId}` : "");
}
