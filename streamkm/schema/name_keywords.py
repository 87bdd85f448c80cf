"""Words in field names that indicate a field's type. They decide only where the values are inconclusive."""


def _parse_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


MEASURES = _parse_words(
    "amount amt total sum count cnt balance price cost fee value revenue sales income salary limit size bytes byte mem"
    " memory rss heap used usage free available capacity disk traffic packets rate ratio score avg mean min max age"
    " weight volume energy power distance population pop qty quantity length errors per temp temperature pressure"
)
#: The amount of a payment, which its values do not identify: a coordinate can be as varied, and a count as skewed.
AMOUNTS = _parse_words("amount price")
IDS = _parse_words("id uuid guid key rowid rownum")
#: These indicate an id if the values increase.
SEQUENCES = _parse_words("index idx seq sequence offset serial")
NUMBER_SUFFIXES = _parse_words("no nr num number nbr")
#: These indicate a code as the last or second-to-last word.
CODES = _parse_words(
    "zip zipcode postal postcode plz pincode fips phone telephone tel msisdn fax port sport dport srcport dstport mcc"
    " naics iban ssn imei imsi sku ean upc isbn asn pid"
)
#: These indicate a code as the last word.
CODE_SUFFIXES = _parse_words("code bin pan cvv last digits account acct card mobile merchant terminal")
#: A status code is a useful feature, unlike other codes.
OUTCOMES = _parse_words("status error exit return response result http")
LABELS = _parse_words(
    "label labels class target fraud fraudulent isfraud anomaly anomalous outlier attack laundering malicious"
    " changepoint chargeback truth y"
)
TIMES = _parse_words("time timestamp ts date datetime epoch at t")
#: These indicate a duration, even next to one of `TIMES`.
DURATIONS = _parse_words("spent duration response wait latency taken since length runtime talk hold")
DATES = _parse_words("day posted posting booked booking created updated modified settled datum fecha when start end")
ELAPSED_TIMES = _parse_words("elapsed uptime clock tick ticks millis seconds secs")
DATE_PARTS = _parse_words("year month day")
#: Entities that a key can identify: payers, then machines.
ENTITIES = _parse_words(
    "account acct card cc client customer cust iban pan subscriber tenant user username"
    " device host hostname instance machine meter node pod sensor server station vehicle"
)
KEY_SUFFIXES = _parse_words("id key name no nr num number uuid")
