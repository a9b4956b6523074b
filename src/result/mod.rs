//! What runs and comparisons give, as plain data: rows of logits, failures, verdicts, findings and signatures.

mod audit;
mod build_info;
mod difference;
mod divergence;
mod failure;
mod finding;
mod graph;
mod logits;
mod noise;
mod operation;
mod rate;
mod scores;
mod signature;
mod sketch;
mod verdict;

pub use audit::{Audit, AuditSummary, Auditing, Checked};
pub use build_info::{BuildInfo, Device};
pub use difference::{Difference, Position, RowDifference, comparable_rows};
pub use divergence::divergence;
pub use failure::{Failure, FailureKind, Stage, Stop};
pub use finding::{Evidence, Explanation, Finding, Flip, Origin, Status, Tensor, Trace, Variant};
pub use graph::{Argument, Graph, Node, NodeId, is_view};
pub use logits::{KeptRows, Logits, little_endian, rows_that_fit};
pub use noise::{Level, Noise, NoiseSources, Precision};
pub use operation::{ErrorMap, Expected, Layout, Operation, Region};
pub use rate::Rate;
pub use scores::{Chunk, RowScore, Scores, Summary, Tokens};
pub use signature::{Condition, FailureSite, Likeness, Match, Role, Signature, Site, conditions, group};
pub use sketch::Sketch;
pub use verdict::{Comparison, SideResult, Verdict};
