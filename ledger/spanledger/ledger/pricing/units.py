"""The units that are billed beside plain tokens, under genai-prices' names."""

from genai_prices.data_units import unit_data

MODALITIES = ("audio", "image", "video")

SEPARATE_UNITS = {
    name: (str(unit["price_key"]), int(unit["per"]))
    for name, unit in unit_data.items()
    if "token" not in name and name != "requests"
}
"""Those that are no part of the tokens, each with the name of its rate and the count that the rate is for."""

MAIN_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
TOKEN_RATES = (
    *MAIN_RATES,
    "cache_write_1h_mtok",
    "output_reasoning_mtok",
    "output_citation_mtok",
    *(f"{side}_{modality}_mtok" for modality in MODALITIES for side in ("input", "output")),
    *(f"cache_{modality}_read_mtok" for modality in MODALITIES),
)
RATE_NAMES = (*TOKEN_RATES, *(rate for rate, _ in SEPARATE_UNITS.values()), "requests_kcount")
ROUTER_FEE = "router_input_mtok"
