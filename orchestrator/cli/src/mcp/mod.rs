//! `berth mcp`: signs in to MCP servers with OAuth, and keeps the grants in vaults. The tokens go
//! from the authorization server to the orchestrator, and are never printed or written to disk.

mod authorization;
mod browser;
mod redirect;

use anyhow::{Context, Result, ensure};
use berth_api::v1::{CreateVaultRequest, DeleteGrantRequest, SetGrantRequest};
use berth_shared::oauth;
use url::Url;

use self::authorization::{ClientArgs, Discovered};
use self::redirect::Redirect;
use crate::{
    client::{Client, Connection},
    ctrl_c, view,
};

#[derive(clap::Args)]
pub struct Mcp {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Sign in to an MCP server in a browser, and store the grant in a vault
    Login(Box<Login>),
    /// Remove an MCP server's grant from a vault
    Logout(Target),
}

#[derive(clap::Args)]
struct Target {
    /// The MCP server's URL, as the agent has it
    #[arg(value_parser = parse_server_url)]
    url: Url,
    /// The vault that holds the grant
    #[arg(long, value_name = "ID")]
    vault: String,
}

#[derive(clap::Args)]
struct Login {
    #[command(flatten)]
    target: Target,
    /// Scopes to ask for, in place of those that the server suggests. Repeatable
    #[arg(long)]
    scope: Vec<String>,
    #[command(flatten)]
    client: ClientArgs,
    /// The loopback address that the browser returns to. Port 0 is any free port
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:0/callback")]
    redirect_url: Url,
    /// Only print the address to open
    #[arg(long)]
    no_browser: bool,
}

impl Mcp {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        match self.action {
            Action::Login(login) => ctrl_c::unless_pressed(login.run(&client)).await?,
            Action::Logout(Target { url, vault }) => {
                let request = DeleteGrantRequest { vault_id: vault, server_url: url.to_string() };
                client.call(async || client.vaults().delete_grant(request.clone()).await).await?;
                view::print(&format!("removed the grant for {url}"))
            }
        }
    }
}

impl Login {
    async fn run(self, client: &Client) -> Result<()> {
        let Target { url, vault } = self.target;
        let redirect = Redirect::listen(self.redirect_url).await?;
        let discovered = Discovered::at(&url).await;
        let discovered = discovered.with_context(|| format!("cannot sign in to {url}"))?;

        // This also finds a wrong --server or too weak a key before the user has signed in.
        let create = CreateVaultRequest { vault_id: vault.clone(), ..Default::default() };
        client.call(async || client.vaults().create_vault(create.clone()).await).await?;

        let authorization = discovered.start(self.client, &self.scope, redirect.url()).await?;
        view::note(format!("Open this address to sign in:\n\n  {}\n", authorization.url()));
        view::note(
            "If the browser is on another machine, it ends on a page that does not load. \
             Paste that page's address here.",
        );
        if !self.no_browser {
            browser::open(authorization.url());
        }
        let answer = redirect.wait(&authorization.state()).await?;
        let (credentials, scopes) = authorization.finish(&answer).await?;

        if credentials.refresh_token.is_empty() && credentials.expires_in.is_some() {
            view::note(
                "[the server gave no refresh token, so sign in again when this one expires]",
            );
        }
        let request = SetGrantRequest {
            vault_id: vault.clone(),
            server_url: url.to_string(),
            scopes,
            credentials: Some(credentials),
        };
        client.call(async || client.vaults().set_grant(request.clone()).await).await?;
        view::print(&format!("stored the grant for {url} in vault {vault}"))
    }
}

fn parse_server_url(text: &str) -> Result<Url> {
    let advice = "write the server's whole URL, such as https://HOST/mcp";
    let url = oauth::server_url(text).context(advice)?;
    ensure!(["http", "https"].contains(&url.scheme()), advice);
    ensure!(oauth::is_secure(&url), "tokens must not cross a network unencrypted; use https://");
    Ok(url)
}
