// The list of sessions.
import { get } from "./api.js";
import { el } from "./dom.js";
import { costOf, count, duration, text, time, tokensOf } from "./format.js";
import { heading, sessionLink } from "./layout.js";
import { Paging } from "./paging.js";
import { name, number, table, word } from "./table.js";

const COLUMNS = [
  name("Session", (session) => sessionLink(session.session_id)),
  number("Cost", costOf),
  number("Tokens", tokensOf),
  number("Turns", (session) => count(session.turn_count - session.nested_count)),
  number("Fallbacks", (session) => count(session.fallback_count)),
  number("Wall time", (session) => duration(session.wall_time_ms)),
  word("Architecture", (session) => text(session.tool_invocation_mode)),
  word("Started", (session) => time(session.started_at)),
];

export async function sessionsView() {
  const paging = new Paging("page", 50);
  const { items } = await get("sessions", paging.request);
  const whenEmpty = [
    ["There are no sessions yet. Put a conversation's turns inside ", el("code", "session(id)")],
    [", or set ", el("code", "gen_ai.conversation.id"), " on their spans."],
  ];
  return [
    heading("Sessions", { facts: ["The most recently active first."] }),
    paging.show(items, (sessions) => table("Sessions", COLUMNS, sessions, whenEmpty)),
  ];
}
