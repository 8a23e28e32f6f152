// RUN: pir-opt %s --pass-pipeline="builtin.module(func.func(cse), propagate{reset=true}, dist-to-dense)" --mlir-timing 2>&1 | filecheck %s --check-prefix=TIME
// RUN: pir-opt %s --cse --dist-to-dense --mlir-print-ir-after-change -o %t 2>&1 | filecheck %s --check-prefix=CHANGE
// RUN: pir-opt %s --cse --dist-to-dense --print-ir-before=localize --mlir-print-ir-after=cse -o %t 2>&1 | filecheck %s --check-prefix=PICKED
// RUN: pir-opt %s --cse --mlir-print-ir-before-all -o %t 2>&1 | filecheck %s --check-prefix=BEFORE

#m = #dist.mesh<[mp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<8x4xf32, #m, [shard(0)]>
%0 = pd_op.relu(%x) : tensor<8x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// TIME:      s --cse
// TIME-NEXT: s --propagate
// TIME-NEXT: s propagate
// TIME-NEXT: s partition
// TIME-NEXT: s lower-reshard
// TIME-NEXT: s prune-ranks
// TIME-NEXT: s localize
// TIME-NEXT: s remove-useless-comm
// TIME-NEXT: s --dist-to-dense

// CHANGE-NOT: IR after --cse
// CHANGE:     IR after propagate, inside --dist-to-dense
// CHANGE-NOT: IR after partition
// CHANGE:     IR after prune-ranks, inside --dist-to-dense
// CHANGE:     IR after --dist-to-dense

// PICKED:     IR after --cse
// PICKED:     IR before localize, inside --dist-to-dense
// PICKED-NOT: // IR

// BEFORE: IR before --cse
