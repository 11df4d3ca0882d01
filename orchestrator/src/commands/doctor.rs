//! `berth doctor`: tries everything that `berth serve` depends on, and says how to fix what fails.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use berth_api::sandbox::v1::{
    CreateSandboxRequest, DeleteSandboxRequest, DeleteSnapshotRequest, ExecRequest,
    RunPythonRequest, Sandbox, SnapshotSandboxRequest,
};
use berth_api::v1::content_block::Block;
use berth_api::v1::{Message, ModelSettings, Role};
use berth_machine::block;
use berth_provider::{Providers, Request, Setup, Wait};
use berth_shared::config::ConfigFile;
use berth_shared::duration;
use tonic::Status;

use super::DependencyArgs;
use crate::fleet::{Client, Fleet};

const TIMEOUT: Duration = Duration::from_secs(120);

pub async fn run(args: DependencyArgs, file: &ConfigFile) -> Result<()> {
    let mut healthy = check("database", database(&args)).await;
    let fleet = Fleet::new(TIMEOUT);
    healthy &= check("sandbox services", sandbox_services(&args, &fleet)).await;
    for node in fleet
        .up()
        .into_iter()
        .filter(|node| node.status.engine_error.is_empty() && !node.status.draining)
    {
        let instance = &node.status.instance;
        healthy &= check(&format!("image on {instance}"), image(node.client.clone())).await
            && check(&format!("snapshot store of {instance}"), snapshot_store(node.client)).await;
    }
    healthy &= check("model", model(&args, file)).await;
    ensure!(healthy, "some checks failed");
    Ok(())
}

/// Runs one check, prints its result, and returns whether it passed.
async fn check(name: &str, check: impl Future<Output = Result<String>>) -> bool {
    let result = tokio::time::timeout(TIMEOUT, check)
        .await
        .unwrap_or_else(|_| Err(anyhow!("no answer in {TIMEOUT:?}")));
    match &result {
        Ok(found) => println!("ok    {name}: {found}"),
        Err(error) => println!("FAIL  {name}: {error:#}"),
    }
    result.is_ok()
}

async fn database(args: &DependencyArgs) -> Result<String> {
    let database = args.database.open().await?;
    let written = crate::store::Store::new(database.clone()).database().deployment_id().await;
    database.close().await?;
    written?;
    Ok(format!("{} can be read and written", database.describe()))
}

async fn sandbox_services(args: &DependencyArgs, fleet: &Fleet) -> Result<String> {
    let problems = args.discovery()?.look(fleet).await;
    ensure!(
        problems.is_empty(),
        "{}; start `berth-sandbox serve`, or check --sandbox and --sandbox-token",
        problems.join("; ")
    );
    let nodes: Vec<_> = fleet.up().into_iter().map(|node| node.status).collect();
    if let Some(node) = nodes.iter().find(|node| !node.engine_error.is_empty()) {
        bail!("{}: {}", node.instance, node.engine_error);
    }
    ensure!(
        nodes.iter().any(|node| !node.draining),
        "all are draining; run `berth-sandbox drain --undo`"
    );
    let shared =
        nodes.windows(2).all(|pair| pair[0].snapshot_store_id == pair[1].snapshot_store_id);
    ensure!(
        shared,
        "they have different snapshot stores, so sessions cannot move between them; give all the same --snapshot-store"
    );
    let described = nodes.iter().map(|node| {
        format!("{} ({} of {} running)", node.instance, node.running_sandboxes, node.max_sandboxes)
    });
    Ok(described.collect::<Vec<_>>().join(", "))
}

fn message_only(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}

async fn create_sandbox(client: &mut Client) -> Result<Sandbox> {
    let lifetime = Some(duration::to_proto(TIMEOUT));
    let created = client.create_sandbox(CreateSandboxRequest { lifetime, ..Default::default() });
    Ok(created.await.map_err(message_only)?.into_inner().sandbox.unwrap_or_default())
}

async fn snapshot_store(mut client: Client) -> Result<String> {
    let sandbox_id = create_sandbox(&mut client).await?.sandbox_id;
    let save = SnapshotSandboxRequest {
        sandbox_id: sandbox_id.clone(),
        lifetime: Some(duration::to_proto(TIMEOUT)),
        verify: true,
        ..Default::default()
    };
    let saved = client.snapshot_sandbox(save).await;
    client.delete_sandbox(DeleteSandboxRequest { sandbox_id }).await.map_err(message_only)?;
    let snapshot_id =
        saved.map_err(message_only)?.into_inner().snapshot.unwrap_or_default().snapshot_id;
    client.delete_snapshot(DeleteSnapshotRequest { snapshot_id }).await.map_err(message_only)?;
    Ok("a snapshot can be saved, read back and deleted".into())
}

async fn image(mut client: Client) -> Result<String> {
    let sandbox = create_sandbox(&mut client).await?;
    let sandbox_id = sandbox.sandbox_id;
    let shell = client
        .exec(ExecRequest {
            sandbox_id: sandbox_id.clone(),
            command: "true".into(),
            ..Default::default()
        })
        .await;
    let python = client
        .run_python(RunPythonRequest {
            sandbox_id: sandbox_id.clone(),
            code: "0".into(),
            ..Default::default()
        })
        .await;
    client.delete_sandbox(DeleteSandboxRequest { sandbox_id }).await.map_err(message_only)?;
    shell.map_err(message_only)?;
    let has_python = python.is_ok_and(|cell| cell.into_inner().error.is_none());
    Ok(format!(
        "{} runs commands{}",
        sandbox.image,
        if has_python { " and Python" } else { ", but has no working python3" }
    ))
}

/// Calls none of them: that could cost money, or ask for credentials that nobody meant for Berth.
fn show_providers(providers: &Providers) {
    let mut others = Vec::new();
    for (name, setup) in providers.list() {
        match setup {
            Setup::Ready { .. } => println!("set   provider {name}: {setup}"),
            Setup::Invalid(_) => println!("bad   provider {name}: {setup}"),
            Setup::Assumed { .. } | Setup::Needs(_) => others.push(format!("{name} ({setup})")),
        }
    }
    if !others.is_empty() {
        println!("unset providers: {}", others.join(", "));
    }
}

async fn model(args: &DependencyArgs, file: &ConfigFile) -> Result<String> {
    let (providers, model) = args.models(file)?;
    show_providers(&providers);
    let Some(name) = model.name else {
        bail!("none is chosen; pass --model PROVIDER/MODEL, or set BERTH_MODEL");
    };
    let greeting = Message {
        role: Role::User.into(),
        content: vec![block(Block::Text("Say OK.".into()))],
        ..Default::default()
    };
    let request = Request {
        settings: ModelSettings {
            name: name.to_string(),
            context_window: model.context_window,
            max_output_tokens: Some(16),
            ..Default::default()
        },
        context: Arc::default(),
        context_sequence: 0,
        messages: vec![Arc::new(greeting)],
        images: Default::default(),
        cache_key: String::new(),
        tenant_key: None,
    };
    providers.call(&request, |_| {}).await.map_err(|failure| anyhow!(failure.message))?;
    let facts = providers.describe(&name, Wait::Briefly).await.facts.unwrap_or_default();
    let has_window = model.context_window.or(facts.context_window).is_some();
    let unknown = match (has_window, facts.prices.is_some()) {
        (true, true) => return Ok(format!("{name} answers")),
        (true, false) => "price is",
        (false, true) => "window is",
        (false, false) => "window and price are",
    };
    Ok(format!("{name} answers, but its {unknown} unknown; see `berth models`"))
}
