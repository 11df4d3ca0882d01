//! The store's methods from before it was split into handles, until their last caller has moved.
#![allow(dead_code)]

use std::path::Path;
use std::time::Duration;

use berth_api::v1::{
    Checkpoint, Event, Memory, MessageReceived, Session, SessionCreated, SessionForked, Skill,
    SkillCandidate, SkillCandidateState, TurnResult, Vault,
};
use berth_machine::{Command, Time};
use bytes::Bytes;
use futures::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;

use super::candidates::Unreviewed;
use super::memories::{Query, Scope};
use super::sweeps::Candidate;
use super::turns::EndedTurn;
use super::*;
use crate::ids::{ReplicaId, SessionId, SessionKey, Tenant};
use crate::skills::{Bundle, Contents};

impl<'a> IntoFuture for &'a Tenants {
    type Output = Result<Vec<(Tenant, Quota)>>;
    type IntoFuture = BoxFuture<'a, Self::Output>;
    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.list())
    }
}

impl<'a> IntoFuture for &'a MaskingKeys {
    type Output = Result<Vec<StoredMaskingKey>>;
    type IntoFuture = BoxFuture<'a, Self::Output>;
    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.list())
    }
}

fn convert(
    Bundle { name, description, contents: Contents { instructions, files }, tar, digest }: Bundle,
) -> NewSkill {
    NewSkill { name, description, contents: SkillContents { instructions, files }, tar, digest }
}

impl Store {
    pub async fn put_blob(&self, session: &SessionKey, data: Bytes) -> Result<String> {
        self.blobs().put(session, data).await
    }
    pub async fn blob(&self, id: &SessionId, hash: &str) -> Result<Option<Bytes>> {
        self.blobs().get(id, hash).await
    }
    pub async fn add_candidate(
        &self,
        session: &SessionKey,
        candidate: SkillCandidate,
    ) -> Result<()> {
        self.skill_candidates().add(session, candidate).await
    }
    pub async fn candidate(&self, tenant: &Tenant, id: &str) -> Result<Option<SkillCandidate>> {
        self.skill_candidates().get(tenant, id).await
    }
    pub async fn list_candidates(
        &self,
        tenant: &Tenant,
        state: SkillCandidateState,
        after: (i64, &str),
        limit: usize,
    ) -> Result<Vec<SkillCandidate>> {
        self.skill_candidates().list(tenant, state, after, limit).await
    }
    pub async fn promote_candidate(
        &self,
        tenant: &Tenant,
        id: &str,
        bundle: Bundle,
        may_replace: bool,
        now: Time,
    ) -> Result<std::result::Result<Skill, Unreviewed>> {
        self.skill_candidates().promote(tenant, id, convert(bundle), may_replace, now).await
    }
    pub async fn reject_candidate(
        &self,
        tenant: &Tenant,
        id: &str,
    ) -> Result<std::result::Result<(), Unreviewed>> {
        self.skill_candidates().reject(tenant, id).await
    }
    pub async fn check_kept(&self, session: &SessionId, checkpoint: &Checkpoint) -> Result<()> {
        self.checkpoints().check_kept(session, checkpoint).await
    }
    pub async fn save_definition<D: Definition>(
        &self,
        tenant: &Tenant,
        definition: D,
        save: Save,
        now: Time,
    ) -> Result<D> {
        self.definitions::<D>().save(tenant, definition, save, now).await
    }
    pub async fn definition<D: Definition>(
        &self,
        tenant: &Tenant,
        name: &str,
        version: i32,
    ) -> Result<Option<D>> {
        self.definitions::<D>().get(tenant, name, version).await
    }
    pub async fn list_definitions<D: Definition>(
        &self,
        tenant: &Tenant,
        after: &str,
        limit: usize,
    ) -> Result<Vec<D>> {
        self.definitions::<D>().list(tenant, after, limit).await
    }
    pub async fn delete_definition<D: Definition>(
        &self,
        tenant: &Tenant,
        name: &str,
    ) -> Result<bool> {
        self.definitions::<D>().delete(tenant, name).await
    }
    pub async fn delete_session(&self, key: &SessionKey) -> Result<Vec<Removal>> {
        self.sessions().delete(key).await
    }
    pub async fn start_upkeep(&self) -> AbortOnDropHandle<()> {
        self.maintenance().start().await
    }
    pub async fn fork_session(
        &self,
        source: &SessionKey,
        created: SessionCreated,
        request_id: String,
        through: i64,
        forked: SessionForked,
        now: Time,
    ) -> Result<Option<StoredSession>> {
        self.sessions().fork(source, created, request_id, through, forked, now).await
    }
    pub async fn create_thread(
        &self,
        parent: &SessionKey,
        created: SessionCreated,
        now: Time,
    ) -> Result<()> {
        self.sessions().create_subagent(parent, created, now).await
    }
    pub async fn enqueue(&self, ticket: &Ticket, command: &Command) -> Result<()> {
        self.inbox().enqueue(ticket, command).await
    }
    pub async fn unread(&self, lease: &Lease) -> Result<Vec<(i64, Command)>> {
        self.inbox().unread(lease).await
    }
    pub async fn receipt(&self, ticket: &Ticket) -> Result<Option<Receipt>> {
        self.inbox().receipt(ticket).await
    }
    pub async fn pending_messages(
        &self,
        id: &SessionId,
        after: i64,
        limit: usize,
    ) -> Result<Vec<(i64, MessageReceived)>> {
        self.inbox().pending_messages(id, after, limit).await
    }
    pub async fn create_key(
        &self,
        tenant: &Tenant,
        role: Role,
        note: &str,
        now: Time,
    ) -> Result<(String, String)> {
        self.api_keys().create(tenant, role, note, now).await
    }
    pub async fn find_key(&self, secret: &str) -> Result<Option<ApiKey>> {
        self.api_keys().find(secret).await
    }
    pub async fn keys(&self) -> Result<Vec<ApiKey>> {
        self.api_keys().list().await
    }
    pub async fn has_keys(&self) -> Result<bool> {
        self.api_keys().any_exist().await
    }
    pub async fn revoke_key(&self, id: &str, now: Time) -> Result<bool> {
        self.api_keys().revoke(id, now).await
    }
    pub async fn requests_per_second(&self, tenant: &Tenant) -> Result<i64> {
        self.tenants().requests_per_second(tenant).await
    }
    pub async fn heartbeat(&self, replica: &ReplicaId, lease: Duration) -> Result<()> {
        self.leases().heartbeat(replica, lease).await
    }
    pub async fn resign(&self, replica: &ReplicaId) -> Result<()> {
        self.leases().resign(replica).await
    }
    pub async fn sessions_with_work(
        &self,
        replica: &ReplicaId,
        limit: usize,
    ) -> Result<Vec<SessionId>> {
        self.leases().sessions_with_work(replica, limit).await
    }
    pub async fn held_by(&self, replica: &ReplicaId) -> Result<Vec<SessionId>> {
        self.leases().held_by(replica).await
    }
    pub async fn claim(&self, id: &SessionId, replica: &ReplicaId) -> Result<Option<Lease>> {
        self.leases().claim(id, replica).await
    }
    pub async fn commit(&self, lease: &mut Lease, commit: Commit) -> Result<Committed> {
        self.log().commit(lease, commit).await
    }
    pub async fn events(&self, id: &SessionId, after: i64, limit: usize) -> Result<Vec<Event>> {
        self.log().events(id, after, limit).await
    }
    pub async fn replay(
        &self,
        id: &SessionId,
        after: i64,
        apply: impl FnMut(&Event) + Send,
    ) -> Result<()> {
        self.log().replay(id, after, apply).await
    }
    pub async fn add_masking_key(&self, key: StoredMaskingKey) -> Result<()> {
        self.masking_keys().add(key).await
    }
    pub async fn reseal_masking_key(&self, key: StoredMaskingKey) -> Result<()> {
        self.masking_keys().reseal(key).await
    }
    pub async fn add_memory(
        &self,
        scope: &Scope,
        id: &str,
        text: &str,
        session_name: &str,
        now: Time,
    ) -> Result<Option<Memory>> {
        self.memories().add(scope, id, text, session_name, now).await
    }
    pub async fn update_memory(
        &self,
        tenant: &Tenant,
        id: &str,
        text: &str,
        now: Time,
    ) -> Result<Option<Memory>> {
        self.memories().update(tenant, id, text, now).await
    }
    pub async fn delete_memory(&self, tenant: &Tenant, id: &str, now: Time) -> Result<bool> {
        self.memories().delete(tenant, id, now).await
    }
    pub async fn forget_memory(&self, scope: &Scope, id: &str, now: Time) -> Result<bool> {
        self.memories().forget(scope, id, now).await
    }
    pub async fn recent_memories(
        &self,
        scope: &Scope,
        before: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Memory)>> {
        self.memories().recent(scope, before, limit).await
    }
    pub async fn profile(&self, tenant: &Tenant, identity: &str) -> Result<Option<String>> {
        self.memories().profile(tenant, identity).await
    }
    pub async fn set_profile(
        &self,
        tenant: &Tenant,
        identity: &str,
        text: Option<&str>,
    ) -> Result<bool> {
        self.memories().set_profile(tenant, identity, text).await
    }
    pub async fn search_memories(
        &self,
        scope: &Scope,
        query: &Query,
        limit: usize,
    ) -> Result<Vec<Memory>> {
        self.memories().search(scope, query, limit).await
    }
    pub async fn deployment_id(&self) -> Result<String> {
        self.database().deployment_id().await
    }
    pub async fn removals(&self, after: &str, limit: usize) -> Result<Vec<Removal>> {
        self.cleanup().pending_removals(after, limit).await
    }
    pub async fn finish_removal(&self, removal: Removal) -> Result<()> {
        self.cleanup().finish_removal(removal).await
    }
    pub async fn create_session(
        &self,
        tenant: &Tenant,
        created: SessionCreated,
        request_id: String,
        now: Time,
    ) -> Result<Option<StoredSession>> {
        self.sessions().create(tenant, created, request_id, now).await
    }
    pub async fn find_session(&self, tenant: &Tenant, name: &str) -> Result<Option<StoredSession>> {
        self.sessions().find(tenant, name).await
    }
    pub async fn summary(&self, id: &SessionId) -> Result<Session> {
        self.sessions().summary(id).await
    }
    pub async fn list_sessions(
        &self,
        tenant: &Tenant,
        filter: &SessionFilter,
        limit: usize,
    ) -> Result<Vec<(SessionId, Session)>> {
        self.sessions().list(tenant, filter, limit).await
    }
    pub async fn save_skill(&self, tenant: &Tenant, bundle: Bundle, now: Time) -> Result<Skill> {
        self.skills().save(tenant, convert(bundle), now).await
    }
    pub async fn skill(&self, tenant: &Tenant, name: &str, version: i32) -> Result<Option<Skill>> {
        self.skills().get(tenant, name, version).await
    }
    pub async fn skill_contents(&self, tenant: &Tenant, skill: &Skill) -> Result<Option<Contents>> {
        Ok(self
            .skills()
            .contents(tenant, skill)
            .await?
            .map(|SkillContents { instructions, files }| Contents { instructions, files }))
    }
    pub async fn skill_tar(&self, tenant: &Tenant, skill: &Skill) -> Result<Option<Bytes>> {
        self.skills().tar(tenant, skill).await
    }
    pub async fn list_skills(
        &self,
        tenant: &Tenant,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Skill>> {
        self.skills().list(tenant, after, limit).await
    }
    pub async fn delete_skill(&self, tenant: &Tenant, name: &str) -> Result<bool> {
        self.skills().delete(tenant, name).await
    }
    pub async fn candidates(
        &self,
        sweep: &Sweep,
        after: Option<&Candidate>,
        limit: usize,
    ) -> Result<Vec<Candidate>> {
        self.sweeps().candidates(sweep, after, limit).await
    }
    pub async fn has_work(&self, id: &SessionId) -> Result<bool> {
        self.sessions().has_work(id).await
    }
    pub async fn is_sandbox_claimed(&self, sandbox_id: &str) -> Result<bool> {
        self.cleanup().is_sandbox_claimed(sandbox_id).await
    }
    pub async fn set_quota(&self, tenant: &Tenant, quota: Quota) -> Result<()> {
        self.tenants().set_quota(tenant, quota).await
    }
    pub async fn turn_result(&self, id: &SessionId, turn: i32) -> Result<Option<TurnResult>> {
        self.turns().result(id, turn).await
    }
    pub async fn ended_turns(&self, tenant: &Tenant, after: i64) -> Result<Vec<EndedTurn>> {
        self.turns().ended(tenant, after).await
    }
    pub async fn last_turn_position(&self, tenant: &Tenant) -> Result<i64> {
        self.turns().last_position(tenant).await
    }
    pub async fn note_if_unclaimed(
        &self,
        tenant: &Tenant,
        store_id: &str,
        session_id: &str,
        snapshot_id: &str,
    ) -> Result<()> {
        self.cleanup().note_if_unclaimed(tenant, store_id, session_id, snapshot_id).await
    }
    pub async fn discard_unclaimed(&self, found_before: Time) -> Result<()> {
        self.cleanup().discard_unclaimed(found_before).await
    }
    pub fn sqlite_path(&self) -> Option<&Path> {
        self.database().sqlite_path()
    }
    pub async fn create_vault(&self, tenant: &Tenant, name: &str, now: Time) -> Result<()> {
        self.vaults().create(tenant, name, now).await
    }
    pub async fn vault(&self, tenant: &Tenant, name: &str) -> Result<Option<Vault>> {
        self.vaults().get(tenant, name).await
    }
    pub async fn list_vaults(
        &self,
        tenant: &Tenant,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Vault>> {
        self.vaults().list(tenant, after, limit).await
    }
    pub async fn delete_vault(&self, tenant: &Tenant, name: &str) -> Result<bool> {
        self.vaults().delete(tenant, name).await
    }
    pub async fn delete_secret(&self, tenant: &Tenant, vault: &str, name: &str) -> Result<bool> {
        self.vaults().delete_secret(tenant, vault, name).await
    }
    pub async fn set_secret(&self, secret: Sealed) -> Result<bool> {
        self.vaults().set_secret(secret).await
    }
    pub async fn secrets(&self, tenant: &Tenant, vault: &str) -> Result<Vec<Sealed>> {
        self.vaults().secrets(tenant, vault).await
    }
    pub async fn given_secrets(&self, session: &SessionId) -> Result<Vec<Sealed>> {
        self.vaults().given_secrets(session).await
    }
    pub async fn give_secrets(&self, session: &SessionId, secrets: Vec<Sealed>) -> Result<()> {
        self.vaults().give_secrets(session, secrets).await
    }
    pub async fn sealed_without(&self, key_id: &str) -> Result<Vec<Sealed>> {
        self.vaults().sealed_without(key_id).await
    }
    pub async fn reseal(&self, changes: Vec<(Sealed, Sealed)>) -> Result<()> {
        self.vaults().reseal(changes).await
    }
}
