import { PLACE_STYLES } from '../model/places';
import type { Finding, Place } from '../report';
import { Fixes } from './Fixes';
import { CodeLine, Icon, Location, PlaceNumber, Sentence } from './parts';
import { Values } from './Values';
import { useLabels } from './context';

export function Diagnosis({ finding, hidden }: { finding: Finding; hidden: boolean }) {
  const labels = useLabels();
  return (
    <div
      class="gw-diagnosis"
      role="tabpanel"
      aria-label={labels.diagnosis}
      data-hidden={hidden || undefined}
    >
      {finding.effect && (
        <p class="gw-effect">
          <Sentence text={finding.effect.join(labels.sentenceGap)} />
        </p>
      )}
      <ol class="gw-places">
        {finding.places.map(place => (
          <PlaceItem place={place} />
        ))}
      </ol>
      <Values
        values={finding.saved.values}
        found_values={finding.saved.found_values}
        foundCaption={finding.kind === 'latent' ? labels.changedValues : undefined}
      />
      <p class="gw-explanation">
        <Sentence text={finding.explanation.join(labels.sentenceGap)} />
      </p>
      {finding.alias_chain.length > 0 && (
        <div class="gw-aliases">
          <strong>{labels.aliasChain}</strong>
          <ol>
            {finding.alias_chain.map(({ text, site }) => (
              <li>
                {site && <Location site={site} />}
                <Sentence text={text} />
              </li>
            ))}
          </ol>
        </div>
      )}
      {finding.innocent.length > 0 && (
        <ul class="gw-innocent">
          {finding.innocent.map(text => (
            <li>
              <Icon name="check" />
              <Sentence text={text} />
            </li>
          ))}
        </ul>
      )}
      <Fixes fixes={finding.fixes} />
      {finding.warnings.length > 0 && (
        <details class="gw-warnings">
          <summary>
            <strong>{labels.labelled(labels.warnings)}</strong>
            <Sentence text={finding.warnings.map(warning => warning.remedy).join(' · ')} />
          </summary>
          {finding.warnings.map(({ remedy, why }) => (
            <p>
              <strong>
                <Sentence text={remedy} />
              </strong>
              <br />
              <Sentence text={why} />
            </p>
          ))}
        </details>
      )}
      {finding.message && (
        <details class="gw-message">
          <summary>{labels.torchMessage}</summary>
          <p>{finding.message}</p>
        </details>
      )}
    </div>
  );
}

function PlaceItem({ place }: { place: Place }) {
  const labels = useLabels();
  const { quotes = [] } = place;
  const listed = quotes.filter(quote => quote.role !== 'unlisted');
  const unlisted = quotes.length - listed.length;
  return (
    <li data-place={PLACE_STYLES[place.role]}>
      <PlaceNumber place={place} />
      <div class="gw-place-text">
        {place.site && <Location site={place.site} />}
        <strong>{place.title}</strong> <Sentence text={place.text} />
      </div>
      {listed.map(({ role, site, remark }) => (
        <>
          {remark && (
            <div class="gw-place-text gw-muted">
              <Location site={site} />
              {remark}
            </div>
          )}
          <CodeLine site={site} quote={role} />
        </>
      ))}
      {unlisted > 0 && <div class="gw-muted">{labels.laterWrites(unlisted)}</div>}
    </li>
  );
}
