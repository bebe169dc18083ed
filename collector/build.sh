#!/bin/sh
# Builds the OpenTelemetry Collector of builder-manifest.yaml into collector/bin/otelcol.
# Needs only Go 1.26 or later.
set -eu
CDPATH='' cd -- "$(dirname -- "$0")"
. ./go-settings.sh

# The builder refuses components of another release than its own.
version=$(sed -n 's/^  version: //p' builder-manifest.yaml)

mkdir -p bin
nice go run -trimpath -gcflags="$gcflags" "go.opentelemetry.io/collector/cmd/builder@v$version" \
    --config builder-manifest.yaml --gcflags="$gcflags"

# The original stays, so that a repeat need not link again. Renaming leaves a running Collector alone.
cp bin/_build/otelcol bin/otelcol.new
mv -f bin/otelcol.new bin/otelcol
echo "$PWD/bin/otelcol"
