//! `berth webhooks`: manages webhooks and their deliveries. A new secret is all that goes to
//! standard output, so a script can capture it.

use anyhow::Result;
use berth_api::v1::*;
use berth_shared::{duration, id::ClientId};

use crate::{
    client::{Client, Connection, pages},
    schema::{self, Unset},
    sessions::for_each_id,
    view,
};

#[derive(clap::Args)]
pub struct Webhooks {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Subscribe an address to types of event, and print its signing secret
    Create {
        webhook: String,
        url: String,
        /// A type of event, such as session.status_idled (may be repeated)
        #[arg(long, value_name = "TYPE", value_delimiter = ',', required = true)]
        event: Vec<String>,
        /// What it is for
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
    },
    /// List webhooks
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a webhook as JSON
    Show { webhook: String },
    /// Change a webhook
    #[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
    Update {
        webhook: String,
        /// Its new address
        #[arg(long, group = "change")]
        url: Option<String>,
        /// Replace its types of event (may be repeated)
        #[arg(long, value_name = "TYPE", value_delimiter = ',', group = "change")]
        event: Vec<String>,
        /// What it is for
        #[arg(long, value_name = "TEXT", group = "change")]
        description: Option<String>,
    },
    /// Hold a webhook's deliveries
    Pause { webhook: String },
    /// Send the deliveries that were held, and new ones
    Resume { webhook: String },
    /// Replace the signing secret, and print the new one
    Rotate {
        webhook: String,
        /// How long the old secret signs too [default: 1d]
        #[arg(long, value_name = "TIME")]
        overlap: Option<humantime::Duration>,
    },
    /// List a webhook's deliveries, newest first
    Deliveries {
        webhook: String,
        /// Only those in this state
        #[arg(long)]
        state: Option<State>,
        /// The most to list
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: usize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Send deliveries again
    Resend {
        webhook: String,
        #[arg(required = true)]
        deliveries: Vec<String>,
    },
    /// Remove webhooks with their deliveries
    Delete {
        #[arg(required = true)]
        webhooks: Vec<String>,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum State {
    Pending,
    Delivered,
    Failed,
}

impl Webhooks {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        let request_id = String::from(ClientId::generate());
        let about = |webhook_id| UpdateWebhookRequest { webhook_id, ..Default::default() };
        match self.action {
            Action::Create { webhook, url, event, description } => {
                let request = CreateWebhookRequest {
                    webhook_id: webhook,
                    url,
                    event_types: event,
                    description: description.unwrap_or_default(),
                    request_id,
                };
                let create = async || client.webhooks().create_webhook(request.clone()).await;
                print_secret(&client.call(create).await?.secret)
            }
            Action::List { json } => list(&client, json).await,
            Action::Show { webhook } => {
                let request = GetWebhookRequest { webhook_id: webhook };
                let get = async || client.webhooks().get_webhook(request.clone()).await;
                let webhook = client.call(get).await?.webhook.unwrap_or_default();
                view::print_json(&schema::json(&webhook, Unset::Shown)?)
            }
            Action::Update { webhook, url, event: event_types, description } => {
                let request =
                    UpdateWebhookRequest { url, event_types, description, ..about(webhook) };
                update(&client, request, "updated").await
            }
            Action::Pause { webhook } => {
                let request = UpdateWebhookRequest { paused: Some(true), ..about(webhook) };
                update(&client, request, "paused").await
            }
            Action::Resume { webhook } => {
                let request = UpdateWebhookRequest { paused: Some(false), ..about(webhook) };
                update(&client, request, "resumed").await
            }
            Action::Rotate { webhook: webhook_id, overlap } => {
                let overlap = overlap.map(|overlap| duration::to_proto(*overlap));
                let request = RotateWebhookSecretRequest { webhook_id, overlap, request_id };
                let rotate =
                    async || client.webhooks().rotate_webhook_secret(request.clone()).await;
                print_secret(&client.call(rotate).await?.secret)
            }
            Action::Deliveries { webhook, state, limit, json } => {
                list_deliveries(&client, &webhook, state, limit, json).await
            }
            Action::Resend { webhook, deliveries } => {
                let resend = async |delivery_id| {
                    let webhook_id = webhook.clone();
                    let request = ResendWebhookDeliveryRequest { webhook_id, delivery_id };
                    client.webhooks().resend_webhook_delivery(request).await.map(drop)
                };
                for_each_id(&client, deliveries, "queued", resend).await
            }
            Action::Delete { webhooks } => {
                let delete = async |webhook_id| {
                    let request = DeleteWebhookRequest { webhook_id };
                    client.webhooks().delete_webhook(request).await.map(drop)
                };
                for_each_id(&client, webhooks, "deleted", delete).await
            }
        }
    }
}

fn print_secret(secret: &str) -> Result<()> {
    view::note("Give this signing secret to the receiver. It is not shown again.");
    view::print(secret)
}

async fn update(client: &Client, request: UpdateWebhookRequest, done: &str) -> Result<()> {
    client.call(async || client.webhooks().update_webhook(request.clone()).await).await?;
    view::print(&format!("{done} {}", request.webhook_id))
}

async fn list(client: &Client, json: bool) -> Result<()> {
    let webhooks = pages(usize::MAX, async |page_token| {
        let request = ListWebhooksRequest { page_token, page_size: 0 };
        let list = async || client.webhooks().list_webhooks(request.clone()).await;
        client.call(list).await.map(|page| (page.webhooks, page.next_page_token))
    });
    let header = ["WEBHOOK", "STATE", "PENDING", "URL", "EVENTS"];
    view::print_list(&webhooks.await?, json, header, |it| {
        let state = if it.paused { "paused" } else { "active" };
        let pending = it.pending_deliveries.to_string();
        [it.webhook_id.clone(), state.into(), pending, it.url.clone(), it.event_types.join(",")]
    })
}

async fn list_deliveries(
    client: &Client,
    webhook: &str,
    state: Option<State>,
    limit: usize,
    json: bool,
) -> Result<()> {
    let state = match state {
        None => WebhookDeliveryState::Unspecified,
        Some(State::Pending) => WebhookDeliveryState::Pending,
        Some(State::Delivered) => WebhookDeliveryState::Delivered,
        Some(State::Failed) => WebhookDeliveryState::Failed,
    };
    let deliveries = pages(limit, async |page_token| {
        let request = ListWebhookDeliveriesRequest {
            webhook_id: webhook.into(),
            state: state.into(),
            page_size: limit.min(1_000) as i32,
            page_token,
        };
        let list = async || client.webhooks().list_webhook_deliveries(request.clone()).await;
        client.call(list).await.map(|page| (page.deliveries, page.next_page_token))
    });
    let deliveries = deliveries.await?;
    if json {
        return view::print_json_list(&deliveries);
    }
    // No cell is shortened, since the end of an error matters most.
    let rows = deliveries.into_iter().map(|it| {
        let state = schema::short_name("WebhookDeliveryState", it.state().as_str_name());
        let time = view::time(it.create_time);
        [it.delivery_id, time, it.event_type, state, it.attempts.to_string(), it.last_error]
    });
    let header = ["DELIVERY", "TIME", "EVENT", "STATE", "ATTEMPTS", "ERROR"].map(String::from);
    view::print_table(std::iter::once(header).chain(rows).collect())
}
