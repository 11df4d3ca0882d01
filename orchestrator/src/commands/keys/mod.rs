//! `berth keys`: creates, lists and revokes API keys. On the database it needs no running server and
//! no key. Through a server it needs an admin key, and reaches only that key's tenant.

mod target;

use anyhow::{Result, ensure};
use berth_api::v1::create_key_request::Expiration;
use berth_api::v1::{CreateKeyRequest, Key, KeyRole, ListKeysRequest, RevokeKeyRequest};
use berth_cli::{Client, pages};
use berth_machine::Time;

use self::target::Target;
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::{NewKey, Role, Store};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a new key. From the first key on, every call needs one
    Create {
        /// Whose sessions, agents and environments it reaches. Not with --server [default: default]
        #[arg(long, value_parser = super::tenants::parse_name)]
        tenant: Option<Tenant>,
        /// What it may do
        #[arg(long, default_value = "run")]
        role: Role,
        /// What it is for
        #[arg(long, default_value = "", hide_default_value = true)]
        note: String,
        /// When it stops working, such as 30d or 2030-01-31T00:00:00Z [default: never]
        #[arg(long, value_name = "TIME", value_parser = parse_expiration)]
        expires: Option<Expiration>,
    },
    /// List the keys, without their secrets
    List,
    /// Refuse a key from now on
    Revoke {
        /// As `berth keys list` shows it
        id: String,
    },
}

pub async fn run(Args { action, target }: Args) -> Result<()> {
    if target.is_server()? {
        return through_server(action, &target.connection.open()?).await;
    }
    target.database.with_store(async |store| on_database(action, store).await).await
}

async fn on_database(action: Action, store: Store) -> Result<()> {
    let (keys, now) = (store.api_keys(), clock::now());
    match action {
        Action::Create { tenant, role, note, expires } => {
            let expire_time = match expires {
                Some(Expiration::ExpireTime(time)) => Some(time.into()),
                Some(Expiration::Ttl(ttl)) => Some(now + ttl.try_into()?),
                None => None,
            };
            let tenant = tenant.unwrap_or_else(|| ids::DEFAULT.into());
            let (key, secret) =
                keys.create(NewKey { tenant, role, note, expire_time }, now).await?;
            print_created(&key.into(), &secret);
        }
        Action::List => print_list(keys.list_all().await?.into_iter().map(Key::from)),
        Action::Revoke { id } => {
            let revoked = keys.revoke(&id, now).await?;
            ensure!(revoked, "no key has that id; `berth keys list` shows them");
        }
    }
    Ok(())
}

async fn through_server(action: Action, client: &Client) -> Result<()> {
    match action {
        Action::Create { tenant, role, note, expires } => {
            ensure!(
                tenant.is_none(),
                "--tenant needs the database; a server creates keys only for your own key's tenant"
            );
            let role = KeyRole::from(role).into();
            let request =
                CreateKeyRequest { role, note, expiration: expires, request_id: ids::generate() };
            let create = async || client.keys().create_key(request.clone()).await;
            let created = client.call(create).await?;
            let key = created.key.unwrap_or_default();
            ensure!(
                !created.secret.is_empty(),
                "the key {} was created, but the answer with its secret was lost; revoke it and create another",
                key.key_id
            );
            print_created(&key, &created.secret);
        }
        Action::List => {
            let keys = pages(usize::MAX, async |page_token| {
                let request = ListKeysRequest { page_token, page_size: 0 };
                let list = async || client.keys().list_keys(request.clone()).await;
                client.call(list).await.map(|page| (page.keys, page.next_page_token))
            });
            print_list(keys.await?);
        }
        Action::Revoke { id } => {
            let request = RevokeKeyRequest { key_id: id };
            client.call(async || client.keys().revoke_key(request.clone()).await).await?;
        }
    }
    Ok(())
}

fn parse_expiration(text: &str) -> Result<Expiration> {
    if let Ok(time) = text.parse::<jiff::Timestamp>() {
        ensure!(time > jiff::Timestamp::now(), "use a time in the future");
        return Ok(Expiration::ExpireTime(Time(time.as_microsecond()).into()));
    }
    Ok(Expiration::Ttl(berth_shared::duration::to_proto(super::time::parse(text)?)))
}

fn print_created(key: &Key, secret: &str) {
    let (role, id, tenant) = (Role::from(key.role()).name(), &key.key_id, &key.tenant);
    let until = key.expire_time.map(|time| format!(", until {}", to_seconds(time)));
    let until = until.unwrap_or_default();
    eprintln!("Created the {role} key {id} for the tenant {tenant}{until}. It is not shown again.");
    println!("{secret}");
}

fn print_list(keys: impl IntoIterator<Item = Key>) {
    let print = |[id, tenant, role, created, state, expires, note]: [&str; 7]| {
        println!("{id:<10}{tenant:<17} {role:<7}{created:<22}{state:<9}{expires:<22}{note}");
    };
    print(["ID", "TENANT", "ROLE", "CREATED", "STATE", "EXPIRES", "NOTE"]);
    for key in keys {
        let state = match key.expire_time {
            _ if key.revoke_time.is_some() => "revoked",
            Some(time) if Time::from(time) <= clock::now() => "expired",
            _ => "active",
        };
        let created = to_seconds(key.create_time.unwrap_or_default());
        let expires = key.expire_time.map_or("never".into(), to_seconds);
        let (role, note) = (Role::from(key.role()).name(), key.note.escape_debug().to_string());
        print([&key.key_id, &key.tenant, role, &created, state, &expires, &note]);
    }
}

fn to_seconds(time: prost_types::Timestamp) -> String {
    prost_types::Timestamp { nanos: 0, ..time }.to_string()
}
