//! `berth agents` and `berth environments`: list, show and delete stored definitions.

use anyhow::Result;
use berth_api::v1::{
    Agent, DeleteAgentRequest, DeleteEnvironmentRequest, Environment, GetAgentRequest,
    GetEnvironmentRequest, ListAgentsRequest, ListEnvironmentsRequest,
};

use crate::{
    client::{CallError, Client, Connection, pages},
    schema::{self, Unset},
    sessions::for_each_id,
    view,
};

const SERVER_DEFAULT: &str = "(default)";

#[derive(clap::Args)]
pub struct Catalog {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the latest version of each
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print one as JSON, which `berth apply` reads
    Show {
        id: String,
        /// Which version [default: the latest]
        version: Option<i32>,
    },
    /// Remove them with all their versions; sessions keep their own copies
    Delete {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

impl Catalog {
    pub async fn agents(self) -> Result<()> {
        let client = self.connection.open()?;
        match self.action {
            Action::List { json } => {
                let agents = pages(usize::MAX, async |page_token| {
                    let request =
                        ListAgentsRequest { page_token, page_size: 0, ..Default::default() };
                    let list = async || client.agents().list_agents(request.clone()).await;
                    client.call(list).await.map(|page| (page.agents, page.next_page_token))
                });
                let header = ["AGENT", "VERSION", "MODEL", "DESCRIPTION"];
                view::print_list(&agents.await?, json, header, |agent| {
                    let model = agent.model.as_ref().map_or("", |model| &model.name);
                    row(
                        &agent.agent_id,
                        agent.version,
                        model,
                        [&agent.display_name, &agent.description],
                    )
                })
            }
            Action::Show { id, version } => {
                let agent = agent(&client, id, version.unwrap_or(0)).await?;
                view::print_json(&schema::json(&agent, Unset::Hidden)?)
            }
            Action::Delete { ids } => {
                let delete = async |agent_id| {
                    client.agents().delete_agent(DeleteAgentRequest { agent_id }).await.map(drop)
                };
                for_each_id(&client, ids, "deleted", delete).await
            }
        }
    }

    pub async fn environments(self) -> Result<()> {
        let client = self.connection.open()?;
        match self.action {
            Action::List { json } => {
                let environments = pages(usize::MAX, async |page_token| {
                    let request =
                        ListEnvironmentsRequest { page_token, page_size: 0, ..Default::default() };
                    let list =
                        async || client.environments().list_environments(request.clone()).await;
                    client.call(list).await.map(|page| (page.environments, page.next_page_token))
                });
                let header = ["ENVIRONMENT", "VERSION", "IMAGE", "DESCRIPTION"];
                view::print_list(&environments.await?, json, header, |it| {
                    row(
                        &it.environment_id,
                        it.version,
                        &it.image,
                        [&it.display_name, &it.description],
                    )
                })
            }
            Action::Show { id, version } => {
                let environment = environment(&client, id, version.unwrap_or(0)).await?;
                view::print_json(&schema::json(&environment, Unset::Hidden)?)
            }
            Action::Delete { ids } => {
                let delete = async |environment_id| {
                    let request = DeleteEnvironmentRequest { environment_id };
                    client.environments().delete_environment(request).await.map(drop)
                };
                for_each_id(&client, ids, "deleted", delete).await
            }
        }
    }
}

fn row(id: &str, version: i32, model_or_image: &str, about: [&str; 2]) -> [String; 4] {
    let description = Vec::from_iter(about.into_iter().filter(|it| !it.is_empty())).join(": ");
    let model_or_image = if model_or_image.is_empty() { SERVER_DEFAULT } else { model_or_image };
    [id.into(), version.to_string(), model_or_image.into(), description]
}

pub async fn agent(client: &Client, agent_id: String, version: i32) -> Result<Agent, CallError> {
    let request = GetAgentRequest { agent_id, version };
    let response = client.call(async || client.agents().get_agent(request.clone()).await);
    Ok(response.await?.agent.unwrap_or_default())
}

pub async fn environment(
    client: &Client,
    environment_id: String,
    version: i32,
) -> Result<Environment, CallError> {
    let request = GetEnvironmentRequest { environment_id, version };
    let get = async || client.environments().get_environment(request.clone()).await;
    Ok(client.call(get).await?.environment.unwrap_or_default())
}
