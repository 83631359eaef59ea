/* Prints ResNet-18's five best ImageNet classes for an image.
 *
 *   classify [IMAGE]
 *
 * IMAGE holds 3x224x224 normalised floats, as NumPy's `tofile` writes them. Without it, it is grey.
 */
#include <math.h>
#include <stdio.h>

#include "resnet18.h"

static float image[RESNET18_RUN_IMAGE_SIZE], logits[RESNET18_RUN_LOGITS_SIZE];

int main(int argc, char **argv) {
  if (argc > 1) {
    FILE *file = fopen(argv[1], "rb");
    if (!file || fread(image, sizeof image, 1, file) != 1) {
      fprintf(stderr, "%s does not hold %d floats\n", argv[1], RESNET18_RUN_IMAGE_SIZE);
      return 1;
    }
    fclose(file);
  }

  resnet18_context *context = resnet18_create(0);
  if (!context || resnet18_run(context, image, logits) != RESNET18_OK) {
    fprintf(stderr, "%s\n", resnet18_last_error());
    return 1;
  }
  resnet18_destroy(context);

  for (int place = 0; place < 5; place++) {
    int best = 0;
    for (int n = 1; n < RESNET18_RUN_LOGITS_SIZE; n++)
      if (logits[n] > logits[best]) best = n;
    printf("class %d logit %.9g\n", best, logits[best]);
    logits[best] = -INFINITY;
  }
  return 0;
}
