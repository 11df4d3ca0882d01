//! `berth models`: the server's providers, and what it knows of a model.

use anyhow::Result;
use berth_api::v1::{
    FactSource, GetModelRequest, ListProvidersRequest, ModelDescription, Prices, Provider,
};
use serde_json::json;

use crate::{
    client::{Connection, pages},
    schema::{self, Unset},
    view,
};

#[derive(clap::Args)]
pub struct Models {
    /// Show only this model [default: the providers, and the server's model]
    #[arg(value_name = "PROVIDER/MODEL")]
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Models {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        let request = GetModelRequest { name: self.name.clone().unwrap_or_default() };
        let get = async || client.models().get_model(request.clone()).await;
        let model = client.call(get).await?.model;
        let providers = pages(usize::MAX, async |page_token| {
            let request = ListProvidersRequest { page_token, page_size: 0 };
            let list = async || client.models().list_providers(request.clone()).await;
            client.call(list).await.map(|page| (page.providers, page.next_page_token))
        });
        let mut providers = providers.await?;
        if let Some((name, _)) = request.name.split_once('/') {
            providers.retain(|provider| provider.name == name);
        }

        if self.json {
            let providers = providers.iter().map(|it| schema::json(it, Unset::Shown));
            let providers = providers.collect::<Result<Vec<_>>>()?;
            let model = model.map(|it| schema::json(&it, Unset::Shown)).transpose()?;
            return view::print_json(&json!({ "providers": providers, "model": model }));
        }
        view::print_list(&providers, false, ["PROVIDER", "STATE", "SETUP"], row)?;
        view::print("\n")?;
        match model {
            Some(model) => {
                view::print_table(describe(&model))?;
                advice(&model).map_or(Ok(()), |advice| view::print(&advice))
            }
            None => view::print("The server has no default model. Name one to see what it knows."),
        }
    }
}

fn row(provider: &Provider) -> [String; 3] {
    let state = schema::short_name("ProviderState", provider.state().as_str_name());
    [provider.name.clone(), state, provider.setup.clone()]
}

fn describe(model: &ModelDescription) -> Vec<[String; 3]> {
    let facts = model.facts.unwrap_or_default();
    let row = |label: &str, field: &str, value: Option<String>| {
        let source = match model.get_sources(field).unwrap_or_default() {
            FactSource::Config => "the server's configuration".into(),
            FactSource::Provider => "the provider".into(),
            FactSource::Table => format!("the table of {}", model.table_date),
            FactSource::Relatives => "similar models in the table".into(),
            FactSource::Unspecified => String::new(),
        };
        [label.into(), value.unwrap_or_else(|| "unknown".into()), source]
    };
    let tokens = |count: i32| format!("{count} tokens");
    let yes_or_no = |accepts| String::from(if accepts { "yes" } else { "no" });
    let mut rows = vec![
        ["MODEL".into(), model.name.clone(), "FROM".into()],
        row("window", "context_window", facts.context_window.map(tokens)),
        row("output limit", "max_output_tokens", facts.max_output_tokens.map(tokens)),
        row("images", "accepts_images", facts.accepts_images.map(yes_or_no)),
        row("PDFs", "accepts_pdfs", facts.accepts_pdfs.map(yes_or_no)),
        row("price of 1M tokens", "prices", facts.prices.map(rates)),
    ];
    if facts.accepts_tools == Some(false) {
        rows.push(row("tools", "accepts_tools", Some("described in the prompt".into())));
    } else if facts.accepts_tool_history == Some(false) {
        rows.push(row("earlier tool calls", "accepts_tool_history", Some("sent as text".into())));
    }
    if let Some(long) = facts.prices.and_then(|prices| prices.long_context) {
        let label = format!("  over {} in", long.above_tokens);
        rows.push(row(&label, "prices", Some(rates(long.into()))));
    }
    rows
}

/// What Berth does for lack of a fact, and how to supply it.
fn advice(model: &ModelDescription) -> Option<String> {
    let facts = model.facts.unwrap_or_default();
    let gaps = [
        (facts.context_window.is_none(), "With no known window, Berth assumes a small one.\n"),
        (
            facts.accepts_images.is_none(),
            "Chat Completions gets images only if it is known to take them.\n",
        ),
        (facts.prices.is_none(), "With no price, its tokens are counted as unpriced.\n"),
    ];
    let gaps =
        String::from_iter(gaps.into_iter().filter_map(|(is_gap, text)| is_gap.then_some(text)));
    let remedy = format!(
        "Give what is unknown under [models.{:?}] in the server's config file.",
        model.name
    );
    (!gaps.is_empty()).then(|| format!("\n{gaps}{remedy}"))
}

fn rates(Prices { input, output, cache_read, cache_write, .. }: Prices) -> String {
    let [read, write] = [cache_read, cache_write].map(|price| price.unwrap_or(input));
    format!("{input} in, {output} out, {read} cache read, {write} cache write")
}
