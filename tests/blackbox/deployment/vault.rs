//! Checks that a deployment can store a secret and pass it to a sandbox.

use berth_api::v1::{
    CreateVaultRequest, ExecRequest, RunTaskRequest, SetSecretRequest, exec_response::Update,
    session_service_client::SessionServiceClient, vault_service_client::VaultServiceClient,
    workspace_service_client::WorkspaceServiceClient,
};
use berth_shared::client::Channel;

use crate::one_task::OneTask;

pub async fn run_with_a_vault(task: &OneTask, orchestrator: Channel) {
    let mut vaults = VaultServiceClient::new(orchestrator.clone());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let (vault_id, name, value) = ("v".into(), "TOKEN".into(), "open-sesame".into());
    let secret = SetSecretRequest { vault_id, name, value, variable: true, ..Default::default() };
    vaults.set_secret(secret).await.unwrap();

    let request = RunTaskRequest { vault_ids: vec!["v".into()], ..task.request("a") };
    let response = SessionServiceClient::new(orchestrator.clone()).run_task(request).await;
    task.check(response.unwrap().get_ref());

    let command = "echo $TOKEN | tr a-z A-Z".into();
    let request = ExecRequest { session_id: "a".into(), command, ..Default::default() };
    let mut updates = WorkspaceServiceClient::new(orchestrator).exec(request).await.unwrap();
    let mut stdout = Vec::new();
    while let Some(response) = updates.get_mut().message().await.unwrap() {
        if let Some(Update::Stdout(output)) = response.update {
            stdout.extend(output.data);
        }
    }
    assert_eq!(stdout, b"OPEN-SESAME\n");
}
