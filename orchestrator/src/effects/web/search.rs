//! The `web_search` tool, which uses SearXNG's JSON API.

use berth_api::sandbox::v1::Network;
use berth_machine::ToolOutput;
use serde_json::Value;
use url::Url;

use super::{Failure, Fetcher, WebError};

const MAX_RESULTS: usize = 10;
const MAX_FIELD_BYTES: usize = 2_000;

pub async fn run(
    fetcher: &Fetcher,
    network: &Network,
    endpoint: &str,
    query: &str,
) -> Result<ToolOutput, Failure> {
    if query.trim().is_empty() {
        return Err(Failure::Unsent(WebError::EmptyQuery));
    }
    let url = Url::parse_with_params(endpoint, [("q", query), ("format", "json")])
        .map_err(|error| Failure::Unsent(WebError::InvalidSearchUrl(error)))?;
    let response = fetcher.get(network, url).await?;
    let json: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    let Some(results) = json["results"].as_array() else {
        return Err(Failure::Answered(WebError::NoResultList(response.status)));
    };
    let entries = results.iter().filter(|result| result["url"].is_string()).map(entry);
    let entries = Vec::from_iter(entries.take(MAX_RESULTS));
    Ok(ToolOutput::ok(if entries.is_empty() {
        "[No results.]".into()
    } else {
        entries.join("\n\n")
    }))
}

fn entry(result: &Value) -> String {
    let lines = ["title", "url", "content"].into_iter().map(|field| {
        let text = result[field].as_str().unwrap_or_default();
        let words = text[..text.floor_char_boundary(MAX_FIELD_BYTES)].split_whitespace();
        Vec::from_iter(words).join(" ")
    });
    Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n")
}
