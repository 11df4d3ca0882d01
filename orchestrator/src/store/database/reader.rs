//! Runs reads outside a transaction, each with a timeout.
//!
//! Without one, an unresponsive connection would stall a session forever while its replica's
//! heartbeat kept the lease.

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use sqlx::any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::{Any, AnyPool, Either, Execute, Executor, SqlStr};

use super::with_timeout;

#[derive(Clone, Copy, Debug)]
pub struct Reader<'p>(pub &'p AnyPool);

impl<'p> Executor<'p> for Reader<'p> {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: Execute<'q, Any> + 'q>(
        self,
        query: E,
    ) -> BoxStream<'e, sqlx::Result<Either<AnyQueryResult, AnyRow>>>
    where
        'p: 'e,
    {
        let rows = with_timeout(self.0.fetch_many(query).try_collect::<Vec<_>>());
        rows.map_ok(|rows| stream::iter(rows).map(Ok)).try_flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E: Execute<'q, Any> + 'q>(
        self,
        query: E,
    ) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
    where
        'p: 'e,
    {
        with_timeout(self.0.fetch_optional(query)).boxed()
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [AnyTypeInfo],
    ) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
    where
        'p: 'e,
    {
        with_timeout(self.0.prepare_with(sql, parameters)).boxed()
    }
}
