// Commands that can be pasted into a POSIX shell as they are. `setup` is the answer of `_page/setup`.

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

/** Without `--db`, a command would use the ledger of whichever folder the shell is in. */
export const command = (words, setup) => `spanledger ${words} --db ${quoted(setup.database)}`;

/** The settings that send the spans of the shell's programs to this server, through any proxy that the page came by. */
export function exporterSettings({ token_variable }) {
  const endpoint = location.origin + location.pathname.replace(/\/[^/]*$/, "");
  // Exporters split the headers at commas and then decode them, so each byte of the token is percent-encoded.
  const token = `$(printf %s "\${${token_variable}:?}" | od -An -v -tx1 | tr -d ' \\n' | sed 's/../%&/g')`;
  return [
    `export OTEL_EXPORTER_OTLP_ENDPOINT=${quoted(endpoint)}`,
    "export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
    ...(token_variable ? [`export OTEL_EXPORTER_OTLP_HEADERS="authorization=Bearer%20${token}"`] : []),
  ].join("\n");
}
