// RUN: pir-opt %examples/mlp.mlir --backward --optimizer="clip=1" --gradient-merge="steps=4" -o %t
// RUN: pir-opt %t --tune-for-torch --check-each | filecheck %s
// RUN: pir-opt %t --tune-for-torch -o %t.tuned && pir-check --prove %t %t.tuned

// The sums are reduced as they are. Each reader takes the average, and the accumulator is cleared after its update.
// CHECK-NOT: pd_op.scale_
// CHECK: pd_op.all_reduce(%w{{.}}_GRAD_MERGE)
// CHECK: pd_op.sqrt
// CHECK: pd_op.scale(
// CHECK-NEXT: pd_op.multiply(
// CHECK: pd_op.adamw_(%[[WEIGHT:w.]],
// CHECK-NEXT: pd_op.full
// CHECK-NEXT: pd_op.fill_(%[[WEIGHT]]_GRAD_MERGE
// CHECK: pd_op.adamw_
