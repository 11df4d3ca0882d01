//! `berth vaults`: manages vaults and their secrets. A secret's value is never a command-line
//! argument, since other users and the shell's history could see it.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};
use berth_api::v1::{
    CreateVaultRequest, DeleteSecretRequest, DeleteVaultRequest, GetVaultRequest, Grant,
    ListVaultsRequest, SetSecretRequest, Vault,
};

use crate::{
    client::{Client, Connection, pages},
    input,
    sessions::for_each_id,
    view,
};

/// Well above the server's limit, so that the server's error names the real one.
const MAX_INPUT_MIB: u64 = 1;

#[derive(clap::Args)]
pub struct Vaults {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create an empty vault, unless it exists
    Create { vault: String },
    /// List vaults
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List a vault's secrets and OAuth grants, without their values
    Show {
        vault: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Store a secret, whose value comes from standard input or a hidden prompt
    Set {
        vault: String,
        /// Its name, or provider:NAME for your own key to a model provider
        name: String,
        /// A host that the proxy sends it to, in place of the stand-in that sandboxes get as $NAME.
        /// HTTPS, unless it is written http://HOST:PORT (may be repeated) [default: those that it has]
        #[arg(long, value_name = "HOST", value_delimiter = ',', conflicts_with = "variable")]
        host: Vec<String>,
        /// Give sandboxes the value itself as $NAME, where the agent's code can read it
        #[arg(long)]
        variable: bool,
        /// A host, such as github.com, that gets it only as the token of a session's repository
        #[arg(long, value_name = "HOST")]
        repository_host: Option<String>,
    },
    /// Remove secrets from a vault
    Unset {
        vault: String,
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// Remove vaults with their secrets and grants
    Delete {
        #[arg(required = true)]
        vaults: Vec<String>,
    },
}

impl Vaults {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        match self.action {
            Action::Create { vault } => {
                let request = CreateVaultRequest { vault_id: vault.clone(), ..Default::default() };
                client.call(async || client.vaults().create_vault(request.clone()).await).await?;
                view::print(&format!("vault {vault} is ready"))
            }
            Action::List { json } => {
                let vaults = pages(usize::MAX, async |page_token| {
                    let request = ListVaultsRequest { page_token, ..Default::default() };
                    let list = async || client.vaults().list_vaults(request.clone()).await;
                    client.call(list).await.map(|page| (page.vaults, page.next_page_token))
                });
                let header = ["VAULT", "SECRETS", "GRANTS", "CREATED"];
                view::print_list(&vaults.await?, json, header, |it| {
                    let [secrets, grants] =
                        [it.secrets.len(), it.grants.len()].map(|n| n.to_string());
                    [it.vault_id.clone(), secrets, grants, view::time(it.create_time)]
                })
            }
            Action::Show { vault, json } => {
                let vault = get(&client, &vault).await?;
                view::print_list(
                    &vault.secrets,
                    json,
                    ["SECRET", "VARIABLE", "SET", "HOSTS"],
                    |it| {
                        let variable = if it.variable { "yes" } else { "no" };
                        let mut hosts = it.hosts.clone();
                        if !it.repository_host.is_empty() {
                            hosts.push(format!("{} (git)", it.repository_host));
                        }
                        [
                            it.name.clone(),
                            variable.into(),
                            view::time(it.update_time),
                            hosts.join(" "),
                        ]
                    },
                )?;
                if json || vault.grants.is_empty() { Ok(()) } else { print_grants(&vault.grants) }
            }
            Action::Set { vault, name, mut host, variable, mut repository_host } => {
                ensure!(
                    !name.contains('='),
                    "give the name alone, and the value on standard input"
                );
                let value = value(&name).context("cannot read the value")?;
                if host.is_empty() && !variable && repository_host.is_none() {
                    let secrets = get(&client, &vault).await?.secrets;
                    let old = secrets.into_iter().find(|it| it.name == name).unwrap_or_default();
                    host = old.hosts;
                    repository_host = Some(old.repository_host);
                }
                let request = SetSecretRequest {
                    vault_id: vault,
                    name,
                    value,
                    hosts: host,
                    variable,
                    repository_host: repository_host.unwrap_or_default(),
                };
                let set = async || client.vaults().set_secret(request.clone()).await;
                match &client.call(set).await?.secret.unwrap_or_default().hosts[..] {
                    [] => view::print(&format!("set {}", request.name)),
                    hosts => view::print(&format!("set {} for {}", request.name, hosts.join(", "))),
                }
            }
            Action::Unset { vault, names } => {
                let unset = async |name| {
                    let request = DeleteSecretRequest { vault_id: vault.clone(), name };
                    client.vaults().delete_secret(request).await.map(drop)
                };
                for_each_id(&client, names, "removed", unset).await
            }
            Action::Delete { vaults } => {
                let delete = async |vault_id| {
                    client.vaults().delete_vault(DeleteVaultRequest { vault_id }).await.map(drop)
                };
                for_each_id(&client, vaults, "deleted", delete).await
            }
        }
    }
}

async fn get(client: &Client, vault: &str) -> Result<Vault> {
    let request = GetVaultRequest { vault_id: vault.into() };
    let get = async || client.vaults().get_vault(request.clone()).await;
    Ok(client.call(get).await?.vault.unwrap_or_default())
}

/// No cell is shortened, since `berth mcp logout` needs the whole URL.
fn print_grants(grants: &[Grant]) -> Result<()> {
    let rows = grants.iter().map(|it| {
        let state = if it.revoked { "revoked" } else { "active" };
        [it.server_url.clone(), state.into(), view::time(it.create_time), it.scopes.join(" ")]
    });
    let header = ["GRANT", "STATE", "SET", "SCOPES"].map(String::from);
    view::print("\n")?;
    view::print_table(std::iter::once(header).chain(rows).collect())
}

fn value(name: &str) -> Result<String> {
    if io::stdin().is_terminal() {
        return Ok(rpassword::prompt_password(format!("value of {name}: "))?);
    }
    input::text(io::stdin(), MAX_INPUT_MIB)
}
