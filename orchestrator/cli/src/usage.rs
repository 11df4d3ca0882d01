//! `berth usage`: prints the tokens and cost of model calls.

use std::cell::Cell;

use anyhow::Result;
use berth_api::v1::{ListUsageRequest, UsageRow};

use crate::{
    client::{CallError, Client, Connection, pages},
    start, view,
};

const AMOUNTS: [&str; 7] =
    ["CALLS", "INPUT", "CACHE READ", "CACHE WRITE", "OUTPUT", "REASONING", "COST"];

#[derive(clap::Args)]
pub struct Usage {
    /// What to group by: day, model, agent or label:NAME, with commas between
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "day,model")]
    by: Vec<String>,
    /// The first day, in UTC [default: the earliest]
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<String>,
    /// The last day, which is included [default: the latest]
    #[arg(long, value_name = "YYYY-MM-DD")]
    until: Option<String>,
    /// Only calls to this model
    // The filters have their own variables, so that a default for new sessions hides no spending.
    #[arg(long, value_name = "PROVIDER/MODEL", env = "BERTH_USAGE_MODEL")]
    model: Option<String>,
    /// Only this agent's sessions
    #[arg(long, env = "BERTH_USAGE_AGENT")]
    agent: Option<String>,
    /// Only sessions with this label (may be repeated)
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = start::label, env = "BERTH_USAGE_LABEL")]
    label: Vec<(String, String)>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Usage {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        let request = ListUsageRequest {
            first_day: self.since.unwrap_or_default(),
            last_day: self.until.unwrap_or_default(),
            model: self.model.unwrap_or_default(),
            agent_id: self.agent.unwrap_or_default(),
            labels: self.label.into_iter().collect(),
            group_by: self.by.iter().map(|name| name.trim().to_owned()).collect(),
            ..Default::default()
        };
        let (rows, is_incomplete) = list(&client, &request).await?;
        if is_incomplete {
            view::note("Sessions from before an upgrade are still being counted. Ask again soon.");
        }
        if self.json {
            return view::print_json_list(&rows);
        }

        if rows.is_empty() && !request.model.is_empty() && !request.model.contains('/') {
            view::note("--model takes a name with its provider, as PROVIDER/MODEL.");
        }
        let names = request.group_by.iter().map(|name| name.to_uppercase());
        let mut table = vec![Vec::from_iter(names.chain(AMOUNTS.map(String::from)))];
        table.extend(rows.iter().map(cells));
        if rows.len() > 1 {
            let mut group = vec![String::new(); request.group_by.len()];
            group[0] = "total".to_owned();
            let (total, _) =
                list(&client, &ListUsageRequest { group_by: Vec::new(), ..request }).await?;
            table.extend(total.iter().map(|row| [group.clone(), amounts(row).into()].concat()));
        }
        view::print_table(table)
    }
}

/// Every row, and whether the server has yet to count some sessions.
async fn list(
    client: &Client,
    request: &ListUsageRequest,
) -> Result<(Vec<UsageRow>, bool), CallError> {
    let is_incomplete = Cell::new(false);
    let rows = pages(usize::MAX, async |page_token| {
        let request = ListUsageRequest { page_token, page_size: i32::MAX, ..request.clone() };
        let page = client.call(async || client.usage().list_usage(request.clone()).await).await?;
        is_incomplete.update(|earlier| earlier || page.incomplete);
        Ok((page.rows, page.next_page_token))
    });
    Ok((rows.await?, is_incomplete.get()))
}

fn cells(row: &UsageRow) -> Vec<String> {
    let group = row.group.iter().map(|value| if value.is_empty() { "(none)" } else { value });
    group.map(String::from).chain(amounts(row)).collect()
}

fn amounts(row: &UsageRow) -> [String; AMOUNTS.len()] {
    let usage = row.usage.unwrap_or_default();
    [
        row.calls.to_string(),
        usage.input_tokens.to_string(),
        usage.cache_read_tokens.to_string(),
        usage.cache_write_tokens.to_string(),
        usage.output_tokens.to_string(),
        usage.reasoning_tokens.to_string(),
        view::cost(usage),
    ]
}
