import { get } from "./api.js";
import { el } from "./dom.js";
import { heading, note, warning } from "./layout.js";

export async function emptyLedger() {
  const { hint } = await get("_page/arrivals");
  const endpoint = new URL(".", location.href).href.replace(/\/$/, "");
  const way = (title, code, ...remark) => el("li.card", el("h2", title), el("pre", code), note(remark));
  return [
    heading("The ledger is empty", { facts: ["Send it some spans in one of these ways, then reload."] }),
    hint && warning(hint),
    el(
      "ul.ways",
      way(
        "From any OpenTelemetry exporter",
        `OTEL_EXPORTER_OTLP_ENDPOINT=${endpoint}\nOTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf`,
        "If the server has a token, add ",
        el("code", "OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer%20TOKEN"),
        ".",
      ),
      way(
        "From Python",
        "from spanledger.instrumentation import instrument\n\ninstrument()",
        "Call it once, before the agent runs, with ",
        el("code", "SPANLEDGER_DATABASE"),
        " set to this server's database.",
      ),
      way("From a file of spans", "spanledger import FILE", "Give it this server's ", el("code", "--db"), "."),
      way("Just to look around", "spanledger demo", "A scripted agent, with no key or network. It keeps a ledger of its own."),
    ),
  ];
}
