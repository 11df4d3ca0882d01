//! The built-in table of hosted models, which `refresh.py` writes.

use std::sync::LazyLock;

use berth_api::v1::{FactSource, LongContextPrices, ModelFacts, Prices};

use super::names;

const TEXT: &str = include_str!("table.tsv");

/// The vendors' own models that nobody else can host, by the start of their names. Any provider that
/// serves one is passing it on, so the maker's figures hold. Vertex still lists some that Anthropic
/// has retired.
const CLOSED: [(&str, &str); 5] = [
    ("anthropic", "claude-"),
    ("vertex", "claude-"),
    ("gemini", "gemini-"),
    ("xai", "grok-"),
    ("openai", ""),
];

static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
    let lines = TEXT.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| Row::parse(line).expect("a test reads every row")).collect()
});

struct Row {
    vendor: &'static str,
    key: String,
    facts: ModelFacts,
}

pub fn date() -> &'static str {
    TEXT.lines().next().unwrap_or_default().trim_start_matches("# ")
}

/// `vendor`'s row for the model, or else its maker's, or else what its relatives have in common.
pub fn find(vendor: &str, model: &str) -> Option<(FactSource, ModelFacts)> {
    let key = names::key(model);
    // Bedrock's rows have its regional prices. Its global endpoints charge the maker's.
    let own = (!model.starts_with("global.")).then_some((vendor, ""));
    let listed = own.into_iter().chain(CLOSED).find_map(|(vendor, start)| {
        let row = |key: &str| ROWS.iter().find(|row| row.is_of(vendor, start) && row.key == key);
        row(&key).or_else(|| row(names::undated(&key)))
    });
    match listed {
        Some(row) => Some((FactSource::Table, row.facts)),
        None => Some((FactSource::Relatives, of_relatives(&key)?)),
    }
}

/// For a closed model that is newer than the table. A price cannot be guessed.
fn of_relatives(key: &str) -> Option<ModelFacts> {
    let is_closed = |row: &&Row| CLOSED.iter().any(|(vendor, start)| row.is_of(vendor, start));
    let closed = || ROWS.iter().filter(is_closed);
    let shared = |row: &Row| names::shared_words(key, &row.key);
    let most = closed().map(shared).max()?;
    // Other makers also give their first word to open models, such as `gpt-oss`.
    if most < if key.starts_with("claude-") { 1 } else { 2 } {
        return None;
    }
    let relatives = || closed().filter(|row| shared(row) == most).map(|row| row.facts);
    Some(ModelFacts {
        context_window: relatives().filter_map(|facts| facts.context_window).min(),
        accepts_images: relatives().all(|facts| facts.accepts_images()).then_some(true),
        ..Default::default()
    })
}

impl Row {
    fn is_of(&self, vendor: &str, start: &str) -> bool {
        self.vendor == vendor && self.key.starts_with(start)
    }

    fn parse(line: &'static str) -> Option<Self> {
        let [vendor, model, window, output, images, pdfs, usual, long] = cells(line, '\t')?;
        let ability = |cell: &str| (cell != "-").then_some(cell == "yes");
        let long_context = long.split_once('/').and_then(|(above, long)| {
            let Prices { input, output, cache_read, cache_write, .. } = prices(long)?;
            let above_tokens = above.parse().ok()?;
            Some(LongContextPrices { above_tokens, input, output, cache_read, cache_write })
        });
        let facts = ModelFacts {
            context_window: Some(window.parse().ok()?),
            max_output_tokens: output.parse().ok(),
            prices: prices(usual).map(|usual| Prices { long_context, ..usual }),
            accepts_images: ability(images),
            accepts_pdfs: ability(pdfs),
            ..Default::default()
        };
        Some(Self { vendor, key: names::key(model), facts })
    }
}

fn prices(cell: &str) -> Option<Prices> {
    let [input, output, cache_read, cache_write] = cells(cell, '/')?.map(|it| it.parse().ok());
    Some(Prices { input: input?, output: output?, cache_read, cache_write, long_context: None })
}

fn cells<const N: usize>(text: &str, separator: char) -> Option<[&str; N]> {
    Vec::from_iter(text.split(separator)).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_read_whole_and_is_found_by_its_name() {
        let lines = Vec::from_iter(TEXT.lines().filter(|line| !line.starts_with('#')));
        assert!(lines.len() > 200);
        for line in lines {
            let [vendor, model, .., usual, long] = cells::<8>(line, '\t').unwrap();
            let Row { facts, key, .. } = Row::parse(line).unwrap();
            assert_eq!(facts.prices.is_some(), usual != "-", "{line}");
            assert_eq!(
                facts.prices.and_then(|it| it.long_context).is_some(),
                long != "-",
                "{line}"
            );
            assert!(facts.prices.is_none_or(|it| it.input > 0.0 && it.output > 0.0), "{line}");
            assert_eq!(find(vendor, model), Some((FactSource::Table, facts)), "{line}");
            assert!(vendor != "openai" || !key.contains("oss"), "{line} is an open model");
        }
        assert_eq!(date().len(), "2026-12-31".len());
    }
}
