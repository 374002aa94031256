//! What the API promises about one pool name. Every call is atomic, and a restart changes nothing.

use mvm_api::ErrorCode::{NameTaken, NotFound};

use super::history::{Call, Name, Op, Reply};
use super::search::{Model, Phase};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pool {
    snapshot: Name,
    size: u32,
}

pub struct PoolModel(pub Name);

impl Model for PoolModel {
    type State = Option<Pool>;

    fn concerns(&self, call: &Call) -> bool {
        call.op.pool() == Some(self.0)
    }

    fn steps(&self, pool: Option<Pool>, call: &Call, _: Phase) -> Vec<(Option<Pool>, Phase)> {
        let is_create = matches!(call.op, Op::CreatePool { .. });
        let changes_nothing = match (&call.reply, call.code()) {
            (Reply::Lost, _) => true,
            (Reply::Started { .. }, _) => pool.is_some(),
            (Reply::Pool { snapshot, size }, _) => {
                pool.is_some_and(|pool| pool.snapshot == snapshot.as_str() && pool.size == *size)
            }
            (_, Some(NotFound)) => pool.is_none() && !is_create,
            (_, Some(NameTaken)) if is_create => pool.is_some(),
            // The model of the VM's name judges the other failures of a take.
            (_, Some(_)) => matches!(call.op, Op::Take { .. }),
            _ => false,
        };
        let changed = match (call.op, pool) {
            _ if call.code().is_some() => None,
            (Op::CreatePool { snapshot, size, .. }, None) => Some(Some(Pool { snapshot, size })),
            (Op::UpdatePool { snapshot, size, .. }, Some(old)) => Some(Some(Pool {
                snapshot: snapshot.unwrap_or(old.snapshot),
                size: size.unwrap_or(old.size),
            })),
            (Op::RemovePool(_), Some(_)) => Some(None),
            _ => None,
        };
        let states = changes_nothing.then_some(pool).into_iter().chain(changed);
        states.map(|state| (state, Phase::Done)).collect()
    }
}
